PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
KERNEL := $(wildcard hashdb/index/kernel/* hashdb/index/binding/*)
EXTENSION := $(wildcard extension/src/* hashdb/index/kernel/*) extension/add_footer.py
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
# A folder with duckdb.h and duckdb_extension.h. Unless one is given, they come from DuckDB's source package.
DUCKDB_HEADERS ?= build/duckdb
# The second flag fuses multiplies and adds as a release does, since tests compare distances to the last bit.
SANITIZERS := -O1 -fexpensive-optimizations -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all
# The tests run two at a time, and BLAS threads on top of that only get in each other's way.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: demo extension page-types test test-slow sanitize bench-setup

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

extension: build/hashdb.duckdb_extension

# The tests start many processes, which would each compile the package wherever Python may not cache bytecode.
test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy hashdb cli migrations
	$(BIN)/python -m compileall -q hashdb cli migrations
	$(PYTEST) --ignore tests/slow

# Real models, real browsers, Spark, the extension in other clients, and installs into fresh environments.
# Needs chromium, firefox, Java 17, Node.js, qemu-aarch64 and aarch64-linux-gnu-gcc on PATH.
test-slow: $(VENV)/.test extension page-types
	$(PYTEST) tests/slow

page-types: build/node_modules/.bin/tsc
	$< --noEmit --allowJs --checkJs --strict --noUnusedLocals --target es2023 --module es2022 \
		--lib es2023,dom,dom.iterable $(wildcard hashdb/server/page/*.js) hashdb/server/page/types.d.ts

build/node_modules/.bin/tsc:
	npm install --prefix build --no-save --no-audit --no-fund --silent typescript@5.9

# The kernel's tests, on a copy of the package built with AddressSanitizer and UBSan, and then the extension's. Needs gcc.
sanitize: $(VENV)/.test build/sanitized/hashdb.duckdb_extension
	rm -rf build/sanitize && mkdir -p build/sanitize && cp -r hashdb tests/index/test_kernel.py tests/index/test_cosine.py tests/index/test_fuzz.py build/sanitize
	rm -f build/sanitize/hashdb/index/*.so
	gcc -shared -fPIC $(SANITIZERS) \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(filter %.c,$(KERNEL)) -lm -o build/sanitize/hashdb/index/_kernel.so
	cd build/sanitize && LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(abspath $(BIN))/python -m pytest -q -s -k "not numpy" test_kernel.py test_cosine.py test_fuzz.py
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		HASHDB_EXTENSION=build/sanitized/hashdb.duckdb_extension $(PYTEST) --capture=sys tests/slow/test_extension.py

bench-setup: $(VENV)/.bench

build/hashdb.duckdb_extension: FLAGS := -O3
build/sanitized/hashdb.duckdb_extension: FLAGS := $(SANITIZERS)
build/hashdb.duckdb_extension build/sanitized/hashdb.duckdb_extension: $(EXTENSION) $(DUCKDB_HEADERS)/duckdb_extension.h
	mkdir -p $(@D)
	$(CC) -shared -fPIC -fvisibility=hidden -pthread $(FLAGS) -DDUCKDB_EXTENSION_NAME=hashdb \
		-isystem $(DUCKDB_HEADERS) -Ihashdb/index/kernel $(filter %.c,$^) -lm -o $(@D)/libhashdb.so
	$(PYTHON) extension/add_footer.py $(@D)/libhashdb.so $@ v$(VERSION)

build/duckdb/duckdb_extension.h: | $(BIN)/pip
	$(BIN)/pip download --quiet --no-deps --no-binary duckdb --dest $(@D) duckdb==1.4.4
	tar -xzmf $(@D)/duckdb-1.4.4.tar.gz -C $(@D) --strip-components 5 \
		$(addprefix duckdb-1.4.4/external/duckdb/src/include/,duckdb.h duckdb_extension.h)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"

# Installs the package, which builds the kernel, and the dependency group that the stamp is named after.
$(VENV)/.%: pyproject.toml setup.py $(KERNEL) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter demo,$*),,[encoders,heic,keywords,langchain,plot,server,spark])" --group $*
	touch $@
