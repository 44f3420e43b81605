PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
KERNEL := $(wildcard hashdb/index/kernel/* hashdb/index/binding/*)
# The tests run two at a time, and BLAS threads on top of that only get in each other's way.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: demo test test-slow sanitize bench-setup

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy hashdb cli migrations
	$(PYTEST) --ignore tests/slow

# Real models, a real browser, Spark, and installs into fresh environments. Needs chromium and Java 17 on PATH.
test-slow: $(VENV)/.test
	$(PYTEST) tests/slow

# The kernel's tests, on a copy of the package built with AddressSanitizer and UBSan. Needs gcc.
sanitize: $(VENV)/.test
	rm -rf build/sanitize && mkdir -p build/sanitize && cp -r hashdb tests/index/test_kernel.py tests/index/test_cosine.py tests/index/test_fuzz.py build/sanitize
	rm -f build/sanitize/hashdb/index/*.so
	gcc -shared -fPIC -O1 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(filter %.c,$(KERNEL)) -lm -o build/sanitize/hashdb/index/_kernel.so
	cd build/sanitize && LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(abspath $(BIN))/python -m pytest -q -s -k "not numpy" test_kernel.py test_cosine.py test_fuzz.py

bench-setup: $(VENV)/.bench

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"

# Installs the package, which builds the kernel, and the dependency group that the stamp is named after.
$(VENV)/.%: pyproject.toml setup.py $(KERNEL) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter demo,$*),,[encoders,plot,server,spark])" --group $*
	touch $@
