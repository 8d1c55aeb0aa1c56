# shellcheck shell=bash
# ./run compile-commands: writes compile_commands.json, in which each source file compiles alone.

cd "${root:?}" || exit
mapfile -t flags < <(source_flags)
git ls-files --cached --others --exclude-standard '*.c' '*.cc' | python3 -c '
import json, os, sys
compilers = {".c": ["gcc", "-std=c11"], ".cc": ["g++", "-std=c++20"]}
entries = [
    {
        "directory": os.getcwd(),
        "file": file,
        "arguments": [*compilers[os.path.splitext(file)[1]], *sys.argv[1:], "-c", file],
    }
    for file in sys.stdin.read().splitlines()
]
json.dump(entries, sys.stdout, indent=1)
' "${flags[@]}" >compile_commands.json
echo "wrote $root/compile_commands.json"
