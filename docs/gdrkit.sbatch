#!/usr/bin/env bash
#SBATCH --job-name=gdrkit
#SBATCH --exclusive
#SBATCH --time=30
#
# From one program file to one report. Run one task for each GPU:
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 gdrkit.sbatch [FLAGS for gdrkit bench]
#
#   GDRKIT   the program, on a file system that all nodes see   [./gdrkit]
#   EXPECT   a preset or description to hold the figures against, such as h100-ndr   [none]
#   OUT      the folder for the results   [gdrkit-JOBID]
#
# ib_write_bw, ib_write_lat and all_reduce_perf run too if they are on the PATH.
# A step that fails never stops the later ones; it makes the job exit 1 at the end.
set -uo pipefail
shopt -s nullglob

GDRKIT=$(realpath -e "${GDRKIT:-./gdrkit}") || exit 2
OUT=$(realpath -m "${OUT:-gdrkit-$SLURM_JOB_ID}")
mkdir -p "$OUT" || exit 2
expect=()
[[ -z ${EXPECT:-} ]] || expect=(--expect "$EXPECT")
each_node=(srun --kill-on-bad-exit=0 --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)
failed=()

# step NAME COMMAND...: its output goes to $OUT/NAME.txt.
step() {
    echo "== $1"
    "${@:2}" >"$OUT/$1.txt" 2>&1 || failed+=("$1")
    tail -n 3 "$OUT/$1.txt"
}

step doctor "${each_node[@]}" "$GDRKIT" doctor --json "$OUT/doctor.json"
step conform "${each_node[@]}" --label "$GDRKIT" conform
# `pairs` outlives a dead rank in order to name it, so Slurm must not end the others.
step pairs srun --kill-on-bad-exit=0 --wait=0 "$GDRKIT" bench pairs "${expect[@]}" --json "$OUT/pairs.json" "$@"
step collectives srun "$GDRKIT" bench all-reduce all-gather reduce-scatter all-to-all \
    "${expect[@]}" --json "$OUT/collectives.json" "$@"

server=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
for program in ib_write_bw ib_write_lat; do
    if ((SLURM_JOB_NUM_NODES > 1)) && command -v "$program" >/dev/null; then
        # The second task is the client, and only its table is kept.
        # shellcheck disable=SC2016
        step "site-$program" srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --kill-on-bad-exit=1 --time=5 bash -c \
            'if ((SLURM_PROCID == 0)); then "$0" -a -F >/dev/null; else sleep 3; "$0" -a -F "$1"; fi' \
            "$program" "$server"
    fi
done
if command -v all_reduce_perf >/dev/null; then
    step site-all_reduce_perf srun --time=10 all_reduce_perf -b 8 -e 1G -f 2 -g 1
fi

# Exit status 2 marks a file that holds no results.
runs=()
for file in "$OUT"/{doctor,pairs,collectives}.json "$OUT"/site-*.txt; do
    "$GDRKIT" report "$file" >/dev/null 2>&1
    (($? == 2)) || runs+=("$file")
done
step report "$GDRKIT" report "${runs[@]}" "${expect[@]}" --json "$OUT/all.json" --html "$OUT/report.html"

echo "The report is $OUT/report.html"
((${#failed[@]} == 0)) || { echo "Steps that failed, each with its log in $OUT: ${failed[*]}"; exit 1; }
