#!/bin/sh
# Trains an 11.98 MB drafter for SmolLM2-135M-Instruct, within three minutes, on an 80 GB card.
#     sh scripts/train_smollm2_drafter.sh OUT [flags of shoal train-draft, which override these]
set -eu
out=${1:?Name the folder to write the drafter in.}
shift
python=${PYTHON:-python3}
prompts=$(mktemp)
trap 'rm -f "$prompts"' EXIT
"$python" "$(dirname "$0")/stdlib_prompts.py" "$prompts"
"$python" -m shoal train-draft "$prompts" --out "$out" --minutes 2.7 \
    --max-tokens 256 --bulk 3072 \
    --layers 3 --taps 4 --heads 6 --mlp-width 512 --block 8 \
    --batch 16 --anchors 128 "$@"
