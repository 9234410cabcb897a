PYTHON ?= python3
BIN := .venv/bin
QUICKSTART := notebooks/00_quickstart.ipynb
NOTEBOOKS ?= $(wildcard notebooks/*.ipynb)
# The lessons that download something, or train for up to two minutes, wait for `make test-all`.
LONG_NOTEBOOKS := $(wildcard notebooks/05_*.ipynb notebooks/1[1-9]_*.ipynb notebooks/2?_*.ipynb)
# Without widget state, a saved or exported widget shows as plain HTML, and needs no network.
EXECUTE := $(BIN)/jupyter nbconvert --execute --ExecutePreprocessor.store_widget_state=False \
	--ExecutePreprocessor.record_timing=False --CoalesceStreamsPreprocessor.enabled=True
# The saved outputs of the lessons name their devices.
ON_CPU := CUDA_VISIBLE_DEVICES=
# Other platforms, and the tests that run on each. docs/platforms.md says what they need.
ENVIRONMENTS ?= build/environments
PLATFORMS := colab lowest windows arm
OP_TABLE := tests/ops/test_table.py::test_a_back_end_agrees_with_the_reference
PICTURE := tests/viz/test_draw.py::test_it_saves_every_format_in_both_themes
EVERYWHERE := $(OP_TABLE) $(PICTURE) tests/backends/test_engine.py tests/formats/test_checkpoint.py
test-colab: TESTS ?= -n 2 tests/notebook tests/test_beside_numba.py --nbflow $(QUICKSTART)
test-lowest: TESTS ?= -n 2 $(EVERYWHERE) tests/formats/onnx/test_import.py tests/datasets \
	tests/formats/onnx/test_export.py tests/released tests/runtime/test_wire_formats.py \
	tests/train/test_data.py tests/train/test_logs.py tests/viz/test_plots.py
test-windows test-arm: TESTS ?= -p tests.emulated $(EVERYWHERE) \
	tests/train/test_resume.py::test_an_interrupt_is_raised_again_and_resume_finishes \
	tests/train/test_resume.py::test_an_interrupt_ends_a_callback_that_hangs

.PHONY: lab demo notebooks test test-all test-slow lint bench $(PLATFORMS:%=test-%)

lab: .venv/.lab
	$(BIN)/jupyter lab --allow-root $(QUICKSTART)

demo: .venv/.lab
	$(EXECUTE) --to html --output-dir build $(QUICKSTART)

notebooks: .venv/.dev
	$(ON_CPU) $(EXECUTE) --to notebook --inplace $(NOTEBOOKS)

test: .venv/.dev
	$(BIN)/pytest -n 2 -m "not slow"
	$(ON_CPU) $(BIN)/pytest -n 2 --nbflow $(filter-out $(LONG_NOTEBOOKS),$(NOTEBOOKS))

test-slow: .venv/.dev
	$(BIN)/pytest -m slow
	$(ON_CPU) $(BIN)/pytest --nbflow $(LONG_NOTEBOOKS)

test-all: test test-slow

$(PLATFORMS:%=test-%): test-%: $(ENVIRONMENTS)/%/.made
	$(ON_CPU) $(ENVIRONMENTS)/$*/bin/python -m pytest -m "not slow" $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(ENVIRONMENTS)/%/.made: .ci/environments/% .ci/environments/colab.txt pyproject.toml | .venv/.dev
	PATH="$(abspath $(BIN)):$$PATH" $< $(@D)
	touch $@

# A stamp for each extra of pyproject.toml that has been installed.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --prefer-binary --editable ".[$*]"
	touch $@
