# shellcheck shell=bash
# The parts that look for wrong results.

# What bf16 rounding explains, against f32 on the CPU, as relative errors. Adam turns a gradient near
# zero into a whole step either way, so bf16 on the CPU is itself 0.15 off in the update. The wrong
# update mode is 0.45 off, and the wrong RoPE 0.67.
LOSS_LIMIT=0.001
NORM_LIMIT=0.03
UPDATE_LIMIT=0.25
# In fp8 the CPU's update is itself 0.44 off, so there it shows only a gross fault.
FP8_UPDATE_LIMIT=0.55
INT8_UPDATE_LIMIT=0.4

ADAPTER=adapter/adapter_model.safetensors
# cuBLAS's kernels, in which the sanitizer's tools for threads raise false alarms.
NVIDIA_KERNELS=kns=nvjet,kns=cublas,kns=cutlass,kns=gemm,kns=gemv

# run_doctor SECONDS FLAG...: keeps its output in $work/doctor. Of its checks and its faults, only the
# new ones are reported.
run_doctor() {
  local limit=$1 status known=${#failures[@]} problem
  shift
  within "$limit" "$rpipe" doctor "$@" >"$work/doctor" 2>"$work/doctor.log"
  status=$?
  touch "$work/doctor.seen"
  grep -vxFf "$work/doctor.seen" "$work/doctor" >"$work/doctor.new"
  grep -E '^problem |^ +(ok|WRONG|in) ' "$work/doctor.new" >>"$work/doctor.seen"
  quote <"$work/doctor.new"
  while read -r problem; do
    fail "$problem"
  done < <(sed -n -E 's/^problem //p; s/^ +WRONG (in )/\1/p' "$work/doctor.new")
  # A fault that it has named before still gives it that status.
  if [ $status != 0 ] && [ ${#failures[@]} = "$known" ] && ! grep -q '^problem ' "$work/doctor"; then
    blame $status "the doctor" "$work/doctor.log"
  fi
}

# Finds the cards and their precisions, and fails if there is none to go on with.
part_doctor() {
  local usable
  heading Doctor
  run_doctor $PATIENCE
  usable=$(grep -E '^cuda:[0-9]+ ' "$work/doctor" | grep -v 'too old')
  if [ -z "$usable" ]; then
    if is_among doctor "${unfinished[@]}"; then unfinished=("${wanted[@]}"); fi
    fail "the doctor found no usable GPU"
    return 1
  fi
  first=${usable%% *}
  on_first="hardware.devices=[\"$first\"]"
  cards=$(wc -l <<<"$usable")
  models=$(cut -c9- <<<"$usable" | cut -d, -f1 | sort -u | wc -l)
  gibibytes=$(sed -n -E '1s/.*, ([0-9]+)[.0-9]*GiB.*/\1/p' <<<"$usable")
  # A precision with a fault is tried too: a job is refused only if it uses the faulty operation.
  mapfile -t precisions < <(echo bf16 && awk -v first="$first" '/^cuda:/ { on = ($1 == first) }
    on && /^ +in .*are right$/ { print $2 }
    on && /^ +WRONG in / { print $3 }' "$work/doctor" | tr -d :)
}

# largest_error KEY: between the runs gpu and cpu, relative to the second.
largest_error() {
  # shellcheck disable=SC2016 # This is awk.
  paste <(field "$1" "$work/gpu/metrics.jsonl") <(field "$1" "$work/cpu/metrics.jsonl") |
    reduce 2 '{ e = $1 / $2 - 1; if (e < 0) e = -e; if (e > most) most = e }
      END { printf "%.2e", most }'
}

# weights RUN: the adapter's values, one a line, from behind the file's header.
weights() {
  local file=$work/$1/$ADAPTER
  od -An -v -w4 -tf4 -j $((8 + $(od -An -N8 -tu8 "$file"))) "$file"
}

# How far the run gpu ended from the run cpu, over how far that went from the start. Random rows
# leave the loss nearly flat, so this is what shows a wrong gradient or a lost update.
update_error() {
  # shellcheck disable=SC2016 # This is awk.
  paste <(weights gpu) <(weights cpu) <(weights start) |
    reduce 3 '{ apart += ($1 - $2) ^ 2; moved += ($2 - $3) ^ 2 }
      END { printf "%.2e", sqrt(apart / moved) }'
}

# judge_errors WHAT UPDATE_LIMIT
judge_errors() {
  local loss norm update errors
  loss=$(largest_error loss)
  norm=$(largest_error grad_norm)
  update=$(update_error)
  errors="$1: errors of $loss in losses, $norm in norms, $update in the update"
  errors+=" (limits $LOSS_LIMIT, $NORM_LIMIT, $2)"
  if at_most "$loss" "$LOSS_LIMIT" && at_most "$norm" "$NORM_LIMIT" && at_most "$update" "$2"; then
    say "- $errors"
  else
    fail "$errors"
  fi
}

# short_run WHAT SHAPE RUN SETTING...: reports a run that fails. Its speed is of no interest.
short_run() {
  RPIPE_CALIBRATION=off train "$PATIENCE" "${@:2}" || blame $? "$2, $1" "$work/$3.log"
}

# same_bytes WHAT SHAPE SETTING...: another set-up must save what the run gpu did.
same_bytes() {
  local what=$1 shape=$2
  shift 2
  short_run "$what" "$shape" other "$@" || return
  if cmp -s "$work/gpu/$ADAPTER" "$work/other/$ADAPTER"; then
    say "- $shape, $what: the same bytes ($(sed -n 's/^plan  *//p' "$work/other.log" | cut -d';' -f1,2))"
  else
    fail "$shape, $what: the adapter differs from one worker's"
  fi
}

# compare SHAPE UPDATE PRECISION SETTING...
compare() {
  local shape=$1 update=$2 precision=$3 limit=$UPDATE_LIMIT least
  local on_cpu='hardware.devices=["cpu"]'
  local job=("data.max_length=$parity_length" train.steps=4 train.batch_size=6 train.warmup_steps=0
    train.learning_rate=2e-3 "train.update=$update" hardware.round_size=2
    "hardware.micro_batch_tokens=$((2 * parity_length))" "${@:4}")
  is_among "$precision" "${precisions[@]}" || return
  [ "$precision" != fp8 ] || limit=$FP8_UPDATE_LIMIT
  [ "$precision" != int8 ] || limit=$INT8_UPDATE_LIMIT
  short_run "$first in $precision" "$shape" gpu "${job[@]}" "$on_first" "train.precision=$precision" ||
    return
  short_run CPU "$shape" cpu "${job[@]}" "$on_cpu" &&
    short_run "the start" "$shape" start "${job[@]}" "$on_cpu" train.steps=1 train.learning_rate=0 &&
    judge_errors "$shape, $update updates, $precision" "$limit"

  # The refusal of a tiny budget names the smallest that works, which streams the most.
  job+=("train.precision=$precision")
  train "$PATIENCE" "$shape" other "${job[@]}" "$on_first" hardware.vram=1KiB
  least=$(sed -n 's/.*raise hardware.vram to "\([^"]*\)".*/\1/p' "$work/other.log")
  job+=("hardware.vram=$least")
  same_bytes "one worker in $least" "$shape" "${job[@]}" "$on_first"
  [ "$precision" = bf16 ] || return
  same_bytes "three workers on one card" "$shape" "${job[@]}" \
    "hardware.devices=[\"$first\", \"$first\", \"$first\"]"
  # Cards of different models agree only to rounding.
  if [ "$cards" -gt 1 ] && [ "$models" = 1 ]; then
    same_bytes "all $cards cards" "$shape" "${job[@]}"
  fi
}

part_parity() {
  heading "Four steps against the CPU in f32"
  compare mistral exact bf16
  compare qwen3 delayed bf16
  compare mixtral-nf4 exact bf16 model.quantize=nf4
  compare qwen3.5 exact bf16
  compare gemma3 exact bf16
  compare gemma4 exact bf16
  compare qwen4 exact bf16
  compare qwen3 exact f16
  compare qwen3 exact fp8
  compare qwen3-int8 exact int8
}

# sanitize TOOL FLAG...: runs the doctor's check, which reaches every kernel, under one tool. The
# sanitizer's own summary decides, as the doctor's faults have been reported already.
sanitize() {
  local log=$work/sanitizer.log status
  within "$PATIENCE" "$sanitizer" --tool "$@" --target-processes all --report-api-errors no \
    --print-limit 20 "$rpipe" doctor >"$log" 2>&1
  status=$?
  if grep -q '^=========.*Device not supported' "$log"; then
    say "- $1: not run; the sanitizer does not support this device"
  elif grep -Eq '^========= .*SUMMARY: [1-9]' "$log"; then
    fail "$1 found errors"
    grep '^=========' "$log" | grep -v 'Host Frame' | head -n 60 | quote
  elif grep -q '^========= .*SUMMARY: 0' "$log" && grep -Eq '^ +ok ' "$log"; then
    say "- $1: no errors"
  else
    blame "$status" "$1 did not finish" "$log"
  fi
}

part_sanitizer() {
  heading compute-sanitizer
  if ! command -v "$sanitizer" >/dev/null; then
    say "- Not run: there is no $sanitizer; install a CUDA toolkit, or pass --sanitizer"
    return
  fi
  sanitize memcheck
  sanitize racecheck --kernel-name-exclude "$NVIDIA_KERNELS"
  sanitize synccheck --kernel-name-exclude "$NVIDIA_KERNELS"
}
