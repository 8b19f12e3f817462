VENV ?= .venv
PROMPT ?= In two sentences, what is a shoal of fish?
ARGS ?=

# Through the environment and unexpanded, so that quotes and dollar signs in a prompt survive.
unexport PROMPT
run: export SHOAL_PROMPT := $(value PROMPT)

.PHONY: run test compiler lint sanitize install check-installs

run: install
	@"$(VENV)/bin/shoal" run $(ARGS) -- "$$SHOAL_PROMPT" </dev/null

# Some tests download small models. Without a network they skip, and say so.
test: compiler lint
	OMP_NUM_THREADS=1 "$(VENV)/bin/python" -m pytest -n 2 --dist worksteal $(ARGS)

compiler:
	@command -v g++ >/dev/null || { echo "Error: the tests need g++, to run the CUDA kernels on" \
		"the CPU. Install it (on Debian or Ubuntu: sudo apt install g++)." >&2; exit 1; }

lint: $(VENV)/.ready-to-test
	"$(VENV)/bin/ruff" check .
	"$(VENV)/bin/ruff" format --check .
	find src tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' | \
		xargs "$(VENV)/bin/clang-format" --dry-run --Werror
	"$(VENV)/bin/mypy" src
	"$(VENV)/bin/lint-imports"

# Several GB of downloads, so it is no part of `make test`. Run it before changing a version bound.
check-installs: $(VENV)/.ready-to-test
	sh scripts/check_installs.sh "$(VENV)"

# Without its cache, PyTorch gives each tensor an allocation whose ends memcheck knows. API errors are
# left out, since cuda-bindings probes for functions that a driver lacks; so are PyTorch's kernels.
SANITIZER = compute-sanitizer --error-exitcode 1 --report-api-errors no \
	--kernel-name-exclude kns=_ZN
sanitize: install
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool memcheck "$(VENV)/bin/python" scripts/launch_kernels.py
	$(SANITIZER) --tool racecheck "$(VENV)/bin/python" scripts/launch_kernels.py

install: $(VENV)/.ready-to-run

$(VENV)/.ready-to-run: pyproject.toml scripts/setup.sh
	@sh scripts/setup.sh "$(VENV)" >&2
	@touch "$@"

$(VENV)/.ready-to-test: pyproject.toml scripts/setup.sh
	@sh scripts/setup.sh "$(VENV)" test >&2
	@touch "$@" "$(VENV)/.ready-to-run"
