"""Tables of advice for PyTorch's and TensorFlow's names. A key is names separated by spaces."""

_FETCH = "A tensor has no numbers until it is run: fetch them with nf.run(x, feeds)."
_NO_MODE = "Leave it out: gradients are computed only where nf.grad or an optimiser asks for them."
_PLACE = 'Sessions place tensors: use session.configure(backend="gpu"), or `with nf.device(...)`.'

FOREIGN_ATTRIBUTES = {
    "backward": (
        "nf.grad(loss, variables) gives the gradients, and "
        "nf.Trainer(loss, optimizer).fit(data) trains."
    ),
    "grad": "Gradients are not kept on tensors: nf.grad(loss, x) builds one.",
    "item numpy tolist eval": _FETCH,
    "data assign assign_add assign_sub copy_ add_ sub_ mul_ zero_ fill_ normal_ uniform_": (
        "Read a variable with nf.run(w). Set it with session.assign(w, array), or in a step with "
        "nf.run(..., updates={w: new}). For a layer's first weights, give it init=."
    ),
    "requires_grad requires_grad_ retain_grad": (
        "nf.grad works for any float tensor. To keep weights fixed, use module.freeze(), "
        "nf.variable(value, trainable=False) or nf.stop_gradient(x)."
    ),
    "cpu cuda device": _PLACE,
    "to": f'For another element type, write x.astype("float32"). {_PLACE}',
    "double half int bool": 'Write x.astype("float64"), or "int32" or "bool".',
    "flatten": "nf.flatten(x) keeps the batch axis, and x.ravel() gives one axis.",
    "contiguous clone copy": "Leave it out: a tensor never changes, and has no fixed layout.",
    "dim": "Write x.ndim.",
    "numel": "Write x.size.",
    "t": "Write x.T.",
    "eq": "Write a == b.",
    "pow": "Write x ** p.",
    "mm bmm matmul": "Write a @ b.",
    "expand expand_as": "Write x.broadcast_to(shape).",
    "view_as": "Write x.reshape(other.shape).",
    "repeat": "nf.tile repeats the whole tensor, and nf.repeat each element.",
    "masked_fill": "Write nf.where(mask, value, x).",
    "gather": "Write nf.take_along_axis(x, indices, axis).",
    "chunk split": "Write nf.split(x, parts, axis).",
}

FOREIGN_NAMES = {
    "tensor array asarray as_tensor from_numpy convert_to_tensor": (
        "Use nf.constant for fixed numbers, nf.variable for weights, and nf.placeholder for data."
    ),
    "Input": 'Write nf.placeholder(("batch", features)).',
    "no_grad inference_mode": _NO_MODE,
    "GradientTape autograd gradients": "nf.grad(y, xs) gives the gradients of any result.",
    "global_variables_initializer reset_default_graph": "Leave it out: it is not needed.",
    "manual_seed set_seed set_random_seed": "Write nf.seed(n).",
    "rand randn rand_like randn_like random": (
        "nf.random_normal(shape) and nf.random_uniform(shape) are new at each step. For numbers "
        "that stay, draw them with NumPy."
    ),
    "randint randperm multinomial": (
        "Use nf.random_integers, nf.random_permutation or nf.random_categorical."
    ),
    "float32 float64 int32 int64 uint8 long": 'Element types are strings, such as "float32".',
    "float16 bfloat16 autocast": 'For mixed precision, use nf.Session(precision="bfloat16").',
    "cuda": _PLACE,
    "cat concat hstack vstack": "Write nf.concatenate(tensors, axis), or nf.stack for a new axis.",
    "unsqueeze": "Write nf.expand_dims(x, axis).",
    "permute": "Write nf.transpose(x, axes).",
    "clamp clip_by_value": "Write nf.clip(x, low, high).",
    "gather": "Use nf.take, or nf.take_along_axis for PyTorch's gather.",
    "mm bmm": "Write a @ b.",
    "pow": "Write x ** p.",
    "reduce_sum reduce_mean reduce_max reduce_min reduce_prod": "Leave out `reduce_`: nf.sum(x).",
    "cross_entropy nll_loss sparse_categorical_crossentropy categorical_crossentropy": (
        "Write nf.softmax_cross_entropy(logits, labels)."
    ),
    "binary_cross_entropy binary_cross_entropy_with_logits binary_crossentropy": (
        "Write nf.sigmoid_cross_entropy(logits, targets)."
    ),
    "mse mse_loss": "Write nf.mean_squared_error(prediction, target).",
    "losses metrics": "They are functions of nf, such as nf.softmax_cross_entropy and nf.accuracy.",
    "keras layers Sequential Model Module": "Layers and models are in nf.nn.",
    "optimizers Adam SGD": "Optimisers are in nf.optim.",
    "callbacks": "Callbacks are classes of nf, such as nf.EarlyStopping and nf.Checkpoint.",
    "Callback": "A callback needs no base class: give it on_step, on_epoch or on_end(trainer).",
    "utils data DataLoader": (
        "Give Trainer.fit the arrays and a batch_size, or any iterable. Labels stay whole numbers: "
        "the losses need no one-hot rows."
    ),
}
