# Each target sets up what it needs in $(VENV). `make` alone lists them.

PYTHON ?= python3
VENV ?= .venv
INTEROP ?= .venv-interop
BENCH ?= .venv-bench
HF ?= .venv-hf
NPROC ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu,1)

BIN := $(VENV)/bin
PINS := pyproject.toml constraints.txt
TEST_EXTRAS := dev,s3,curate,classifier,html,trafilatura
ALL_EXTRAS := train,hf,$(TEST_EXTRAS)
HF_EXTRAS := hf,curate,html,trafilatura,s3,gcs
RAY_TESTS := tests/builder/test_executor.py tests/builder/test_gpu_tasks.py \
  tests/operations/test_cluster.py tests/operations/test_private_ray.py

# $(call install,FOLDER,PIP ARGUMENTS) makes the environment if need be, and stamps the target.
define install
	@test -x $(1)/bin/pip || { \
	  $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "shardmill needs Python 3.11 or later. Try: make PYTHON=python3.11 ..." >&2; exit 2; }; \
	  $(PYTHON) -m venv $(1); }
	@echo "Setting up $(1); this happens once." >&2
	@$(1)/bin/python -m pip install --quiet --disable-pip-version-check $(2) >&2
	@touch $@
endef

.PHONY: help demo shards train test test-quick lint test-interop bench bench-gpu

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-13s %s\n", $$1, $$2}'

demo: $(VENV)/.train ## shard a built-in corpus on Ray, train a tiny model, print a sample
	$(BIN)/prep build demo --executor ray
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 trainer/train.py \
	  --shards data/demo --out runs/demo --model tiny --steps 300
	$(BIN)/python -m trainer.sample runs/demo --prompt "The return statement"

shards: $(VENV)/.prep ## DATASET=name|recipe.toml|owner/name [SOURCE=local/copy] [ARGS=...]
	@test -n "$$DATASET" || { echo "Name a dataset, as in: make shards DATASET=tinystories" >&2; \
	  $(BIN)/prep recipes >&2; exit 2; }
	@$(BIN)/prep build "$$DATASET" $(if $(SOURCE),--source "$$SOURCE") $(ARGS)

# When a recipe needs one of these, `prep` makes the target below and starts again.
shards: export SHARDMILL_MAKE_EXTRAS := curate html trafilatura s3 gcs hf
shards: export SHARDMILL_PYTHON_FOR_hf := $(abspath $(HF))/bin/python

# transformers holds tokenizers below 1.0, which would slow down the builds of other recipes.
extra-hf: $(HF)/.ready ;

extra-%:
	@echo "Setting up the extra $*; this happens once." >&2
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$*]' >&2

train: $(VENV)/.train ## [DATASET=name|folder|URL] [NPROC=n] [ARGS=...]; by default the newest shards
	@shards="$$DATASET"; \
	if test -n "$$shards" && test "$${shards#*://}" = "$$shards" && ! test -f "$${shards%@*}/manifest.json" && \
	  ! test -f "$${shards%@*}/mix.json"; then shards="data/$$(basename "$$shards" .toml)"; fi; \
	case "$$shards" in s3://*) extra=s3 driver=s3fs;; gs://*) extra=gcs driver=gcsfs;; *) extra=;; esac; \
	test -z "$$extra" || $(BIN)/python -c "import $$driver" 2>/dev/null || $(MAKE) -s extra-$$extra; \
	exec $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node $(NPROC) \
	  trainer/train.py --shards $${shards:+"$$shards"} $(ARGS)

test: lint ## lint, check types and imports, run the tests
	$(BIN)/pytest -m "not interop" -n 2 --dist worksteal $(ARGS)

test-quick: $(VENV)/.dev ## all but the slow tests, in under a minute
	$(BIN)/pytest -m "not interop and not slow" -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-interop: $(INTEROP)/.ready ## test with transformers, Megatron, datatrove, S3 and the oldest Ray
	$(INTEROP)/bin/pytest tests/interop tests/tokenization tests/stores/test_every_kind.py \
	  $(RAY_TESTS) -n 2 --dist worksteal $(ARGS)

bench: $(VENV)/.dev $(BENCH)/.ready ## CORPUS=folder of JSONL, PAGES=web text or HTML=folder of pages [ARGS=...]; race the other tools
ifdef HTML
	$(BIN)/python -m benchmarks.warc "$$HTML" --peers $(BENCH)/bin/python $(ARGS)
else ifdef PAGES
	$(BIN)/python -m benchmarks.filters "$$PAGES" --peers $(BENCH)/bin/python
	$(BIN)/python -m benchmarks.crawl "$$PAGES" --peers $(BENCH)/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.minhash "$$PAGES" --peers $(BENCH)/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.minhash_curve "$$PAGES"
	$(BIN)/python -m benchmarks.ngrams "$$PAGES"
	$(BIN)/python -m benchmarks.fasttext_kernel "$$PAGES"
	$(BIN)/python -m benchmarks.selecting "$$PAGES"
	$(BIN)/python -m benchmarks.hostile
else
	$(BIN)/python -m benchmarks.race "$$CORPUS" --peers $(BENCH)/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.text_export "$$CORPUS"
	$(BIN)/python -m benchmarks.near_dedup "$$CORPUS" --peers $(BENCH)/bin/python
	$(BIN)/python -m benchmarks.duplicates --millions 20 --dedup near
	$(BIN)/python -m benchmarks.paragraphs "$$CORPUS" --peers $(BENCH)/bin/python --millions 20
endif

bench-gpu: ## on one GPU: the CUDA tests, then the trainer's speed and memory [ARGS=--dry-run]
	@$(if $(filter --dry-run,$(ARGS)),true,nvidia-smi -L 2>/dev/null | grep -q ^GPU) || { \
	  echo "make bench-gpu needs an NVIDIA GPU, and nvidia-smi lists none." \
	    "ARGS=--dry-run tries it on a CPU." >&2; exit 2; }
	@$(MAKE) -s $(INTEROP)/.ready
	$(INTEROP)/bin/python -m benchmarks.gpu $(ARGS)

$(VENV)/.prep: $(PINS)
	$(call install,$(VENV),-c constraints.txt -e .)

$(VENV)/.train: $(VENV)/.prep
	$(call install,$(VENV),-c constraints.txt -e '.[train]')

$(VENV)/.dev: $(VENV)/.train
	$(call install,$(VENV),-c constraints.txt -e '.[$(TEST_EXTRAS)]')

# transformers holds tokenizers below 1.0, so it gets an environment of its own.
$(INTEROP)/.ready: pyproject.toml tests/interop/requirements.txt
	$(call install,$(INTEROP),-r tests/interop/requirements.txt -e '.[$(ALL_EXTRAS)]')

$(HF)/.ready: $(PINS)
	@mkdir -p $(HF) && grep -v '^tokenizers==' constraints.txt > $(HF)/constraints.txt
	$(call install,$(HF),-c $(HF)/constraints.txt -e '.[$(HF_EXTRAS)]')

$(BENCH)/.ready: pyproject.toml benchmarks/requirements.txt $(BENCH)/.dolma
	$(call install,$(BENCH),-r benchmarks/requirements.txt -e .)

# Only its Rust extension is used, and its dependencies conflict with the other tools'.
$(BENCH)/.dolma:
	$(call install,$(BENCH),--no-deps dolma==1.2.1)
