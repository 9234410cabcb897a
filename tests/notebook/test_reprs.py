"""Tensors, variables and modules as text."""

import nbflow as nf


def test_a_module_is_a_tree_in_which_equal_layers_share_a_line():
    layers = [nf.nn.Dense(3, 3) for _ in range(3)]
    net = nf.nn.Sequential(nf.nn.Dense(2, 3), nf.tanh, nf.relu, nf.nn.Sequential(*layers))
    assert repr(net).splitlines() == [
        "Sequential()  45 parameters",
        "  layers.0: Dense(weight (2, 3), bias (3,))  9 parameters",
        "  layers.1: tanh",
        "  layers.2: relu",
        "  layers.3: Sequential()  36 parameters",
        "    layers.0 to layers.2, each: Dense(weight (3, 3), bias (3,))  12 parameters",
    ]


def test_a_module_shows_its_settings_and_may_refer_to_its_owner():
    net = nf.nn.Sequential(nf.nn.Dropout(keep_prob=0.5))
    net.layers[0].owner = net
    assert "keep_prob=0.5" in repr(net)


def test_a_variable_shows_its_present_value(shell):
    shell.run("%%nbflow --no-draw\nw = nf.variable([1, 2])\nh = w * 2")
    shell.run("nf.default_session().assign(w, [3, 4.5])")
    assert shell.text("display(w)") == "<Variable w (2,) float32>\n[3.  4.5]"
    assert shell.text("display([w, h])") == "[<Variable w (2,) float32>, <Tensor h (2,) float32>]"


def test_a_variable_of_another_session_shows_no_untrained_value(shell):
    shell.run("w = nf.variable(1.0)\nother = nf.Session()\nother.assign(w, 2)")
    assert shell.text("display(w)").endswith("(its value is in another session)")


def test_small_values_keep_their_digits(shell):
    assert shell.text("display(nf.variable(3e-5))").endswith("= 3.e-05")
    assert shell.text("display(nf.variable(1.234e-4))").endswith("= 0.0001234")
    assert "3.e-05" in shell.text("display(nf.variable([1, 3e-5]))")


def test_a_tensor_shows_its_value_for_the_examples(shell):
    shell.run("x = nf.placeholder(example=[[1.0, 2.0]], name='x')\nw = nf.variable(3.0)")
    assert shell.text("display(x * w)").endswith("\n[[3. 6.]]")
    shell.run("nf.default_session().assign(w, 4)")
    assert shell.text("display(nf.sum(x * w))").endswith(" = 12.")
    assert shell.text("display(w + 1)").endswith(" = 5.")
    assert shell.text("display(nf.placeholder((2,)) + 1)") == "<Tensor add (2,) float32>"
    assert shell.text("display(x + nf.placeholder((), name='t'))").endswith("t has no example)")
    assert "too large" in shell.text("display(nf.zeros((10**5, 10**5)) + w)")
    assert "cannot be shown" in shell.text("display(nf.take(w[None], nf.cast(x, 'int64')))")


def test_the_magic_prints_draws_and_shows_with_the_examples(shell):
    shown = shell.run(
        "%%nbflow --run s\nx = nf.placeholder(example=[1.0, 2.0])\ns = nf.sum(x)\nx * s"
    )
    value, picture = (output.data["text/plain"] for output in shown.outputs)
    assert (shown.stdout, value.splitlines()[1]) == ("s = 3.0\n", "[3. 6.]")
    assert "s = 3" in picture


def test_a_plot_is_saved_small_also_once_pyplot_has_drawn(shell):
    from IPython.core.pylabtools import print_figure, select_figure_formats

    select_figure_formats(shell.ipython, "png")
    shell.run("trainer = nf.Trainer(nf.variable(1.0) ** 2, nf.optim.SGD(0.1), quiet=True)")
    shell.run("figure = nf.plot_curves(trainer.fit(steps=20))")
    shown, _ = shell.ipython.display_formatter.format(shell("figure"))
    assert 0 < len(shown["image/png"]) < 0.7 * len(print_figure(shell("figure"), base64=True))
