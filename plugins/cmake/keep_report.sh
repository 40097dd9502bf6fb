# Runs the nvcc command that it is given, and keeps the PTX and ptxas's account of each kernel's
# registers and stack in <object>.report/. The tests read them, and need no second compile.
for argument; do
    [ "$previous" = -o ] && folder=$argument.report
    previous=$argument
done
rm -rf "$folder" && mkdir -p "$folder" || exit

"$@" --resource-usage --keep --keep-dir "$folder" 2>"$folder/resources.txt"
status=$?
grep -Ev '^ptxas info|bytes stack frame' "$folder/resources.txt" >&2
find "$folder" -type f ! -name '*.ptx' ! -name resources.txt -delete
exit $status
