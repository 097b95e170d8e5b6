"""A launch script is read as bash runs it, or it is refused. A stub stands for the launcher."""

import shutil
import subprocess

import pytest
import railsim as rs
from hypothesis import example, given, settings
from hypothesis import strategies as st

START = """#!/bin/bash
A=2; export B=3
C=${SIZE:-4} MORE=""
LIST=(5 6)
"""
SHAPE = "--hidden-size 64 --num-attention-heads 2 --vocab-size 128 --bf16"
LAUNCHES = [
    "torchrun train.py --num-layers $A --seq-length $B --micro-batch-size $C {} $MORE",
    'torchrun train.py --num-layers "$A" --seq-length=${{B}} \\\n'
    "  --micro-batch-size ${{LIST[0]}} {} ${{MORE}}",
    'RUN="torchrun train.py --num-layers $A --seq-length $B {} $MORE"\n'
    "eval $RUN --micro-batch-size $C",
    'bash -c "torchrun train.py --num-layers $A --seq-length \\$B {} $MORE '
    '--micro-batch-size ${{1:-7}}"',
    "cd . && torchrun train.py --num-layers $A {} 2>&1 --seq-length $B "
    "--micro-batch-size ${{#LIST[@]}} | cat",
]

# In a template, N is a name, V a value, T a test, and S a statement.
NAMES = ["A", "B", "C"]
VALUES = ["1", "2", "8", "$N", '"$N"', "${N}", "${N:-5}", "${UNSET:-V}", "${UNSET-6}", "${N:+3}"]
VALUES += [
    "$((N+1))",
    "$(( $N * 2 ))",
    "$((N > 2 ? N : 9))",
    "$((-7 / 2 + 9))",
    "$((2**(N % 5) + 1))",
]
VALUES += ["${LIST[1]:-1}", "${1:-3}", "$(($# + 1))", "${N:=4}", "1$N", "'3'"]
TESTS = [
    "true",
    "false",
    "[ $N = 2 ]",
    '[ "$N" != 3 ]',
    "[ $N -gt 2 ]",
    "[ -z $UNSET ]",
    "! (( N > 2 ))",
]
TESTS += ["[ -n $UNSET ]", "[ $UNSET = 1 ]", "[[ $N == 2* ]]", '[[ $N == "2*" ]]', "(( N > 2 ))"]
TESTS += ["[[ $N -le 3 && -n $N ]]", "[[ ! $N -eq 2 || $N = 8 ]]", "test $N -ne 2", "(( UNSET ))"]
TESTS += ['[ "$N" = 2 -o "$N" = 3 -a -n "$MORE" ]', "[[ -z $MORE ]]", "[[ $N == [23] ]]"]
STATEMENTS = ["N=V", "N=V N=V", "export N=V", "N=V true", "N+=1", "((N*=2))", "let N=N+1", ": V"]
STATEMENTS += ['MORE="$MORE --swiglu"', 'MORE+=" --num-layers 7"', "MORE=", "unset A; A=${A:-6}"]
STATEMENTS += ["LIST+=(V)", "LIST=(V V)", 'LIST=("${LIST[@]}" 7)', "LIST=V", "eval N=V", "shift"]
STATEMENTS += ["set -- V V", "cat >/dev/null <<END\nN=9\nEND", ": <<'END'\nN=9\nEND", "# N=9\n:"]
STATEMENTS += ["echo N=9 >/dev/null", "declare N=V", "bash -c 'N=9'", "N=9 | cat", "N=9 & wait"]
NESTED = ["T && {\nS\n}", "T || {\nS\n}", "T && N=V || N=V", "if T; then\nS\nfi", "(\nS\n)", "S\nS"]
NESTED += ["if T; then\nS\nelif T; then\nS\nelse\nS\nfi", "{\nS\n} >/dev/null", "{\nS\n} | cat"]
NESTED += ["case $N in 2|3)\nS\n;; 1*)\nS\n;; *)\nS\n;; esac", "while false; do\nS\ndone"]
NESTED += ["F() {\nS\n}\nF V", "F() {\nlocal N=V\nS\n}\nF", "F() {\nT && return\nS\n}\nF"]
NESTED += ["F() {\nS\n}", "F() {\ndeclare N=7\nS\nreturn 1\nN=9\n}\nF 2 3"]
FOLLOWED = {"N": NAMES, "V": VALUES, "T": TESTS, "S": STATEMENTS, "nested": NESTED}

OTHERS = {
    "N": [],
    "V": [
        *(
            "$(expr $N + 1)",
            "$(cat number)",
            "`echo 6`",
            "${N%2}",
            "${N/2/6}",
            "${#N}",
            "$((N++))",
            "$((010))",
        ),
        *("$((RANDOM % 1 + 6))", "$((N, 6))", "${LIST[-1]}", "${LIST[N]:-2}", "${N^^}"),
    ],
    "T": [
        *(
            "[ -f flag ]",
            "[[ -e flag ]]",
            "grep -q 6 number",
            "[[ $N =~ ^2 ]]",
            "[ $? -eq 0 ]",
            "! T",
        ),
        *("[[ ( $N = 2 ) ]]", "[[ $N == [^2] ]]", "[[ $N < 3 ]]", "[ ! -f flag -a $N = 2 ]"),
    ],
    "S": [
        *("((N++))", "let N++ 'N <<= 1'", "read N < number", "read N <<< 6", "printf -v N 6"),
        *("source settings", ". ./settings; N=V; widen", "readonly N", "declare -i N; N=N+1"),
        *("declare -n REF=N; REF=6", "LIST[0]=6", "unset 'LIST[1]'", "mapfile -t LIST < number"),
        *('eval "$(cat settings)"', "export $(cat number | sed s/^/N=/)", "MORE=$(cat flags)"),
        *("T && exit", "set -a", "export -n N", "IFS=2", "unset N", "N=V && echo >/dev/null | cat"),
        *("LIST=({6..8})", "LIST=(*)", "LIST=($(cat number number) 3)", "getopts x: N -x 6"),
        *("trap 'N=6' DEBUG", "command export N=V", "time N=V", "cat <<END >/dev/null && N=6\nEND"),
    ],
    "nested": [
        *("for N in 6 7; do\nS\ndone", "for ((I=0; I<2; I++)); do\nS\ndone", "for I; do\nS\ndone"),
        *("for I in 1 2; do\nT && break\nS\ndone", "while read N; do\nS\ndone < number"),
        *("cat number | while read I; do\nS\ndone", "I=$(\nS\n)", "T && F() {\nS\n}\nF"),
        *("case $N in 2)\nS\n;& 9)\nS\n;; esac", "until [ $((N+=1)) -gt 3 ]; do :; done"),
        *("F() {\nT && local N=6\nS\n}\nF", "for I in 1 2; do\nS\ncontinue\nS\ndone"),
        "F() {\nS\n}\nN=V F",
    ],
}
ALL = {part: FOLLOWED[part] + OTHERS[part] for part in FOLLOWED}


def filled(random, parts, template, depth):
    """The template, with a random text in place of each of its letters N, V, T and S."""
    text, function = "", f"f{depth}"
    for at, letter in enumerate(template):
        around = template[max(at - 1, 0) : at] + template[at + 1 : at + 2]
        if letter not in "NVTSF" or any(map(str.isupper, around)):
            text += letter
        elif letter == "F":
            text += function
        else:
            nests = letter == "S" and depth > 0 and random.random() < 0.5
            choice = random.choice(parts["nested" if nests else letter])
            text += filled(random, parts, choice, depth - 1)
    return text


@st.composite
def scripts(draw, parts):
    random = draw(st.randoms(use_true_random=False))
    body = filled(random, parts, "S\n" * random.randint(1, 4), depth=2)
    return f"{START}{body}{random.choice(LAUNCHES).format(SHAPE)}\n"


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Gives the job whose flags bash passes to the launcher, or None if there is no such job."""
    folder = tmp_path_factory.mktemp("bash")
    files = {"number": "6\n", "flags": "--swiglu\n", "settings": "B=6\nwiden() { C=9; }\n"}
    files["torchrun"] = '#!/bin/sh\necho "$@" > launched\n'
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "torchrun").chmod(0o755)

    def run(script, args, env, has_flag=False):
        for name in ("launched", "flag"):
            (folder / name).unlink(missing_ok=True)
        if has_flag:
            (folder / "flag").touch()
        (folder / "script").write_text(script)
        variables = env | {"PATH": f"{folder}:/usr/bin:/bin"}
        command = [shutil.which("bash"), "script", *args]
        subprocess.run(
            command, cwd=folder, env=variables, input=b"", capture_output=True, timeout=20
        )
        try:
            return sizes(rs.read_job(f"torchrun {(folder / 'launched').read_text()}"))
        except (FileNotFoundError, rs.InputError):
            return None

    return run


def sizes(job):
    return job.model.layers, job.model.seq_len, job.plan.microbatch, job.model.gated


ARGS = st.sampled_from([[], ["5"], ["6", "7"]])
ENV = st.sampled_from([{}, {"SIZE": "8"}])


@settings(max_examples=150)
@given(scripts(ALL), ARGS, ENV)
@example(START + "[ -f flag ] && A=8\n" + LAUNCHES[0].format(SHAPE), [], {})
def test_a_script_gives_what_bash_launches_or_is_refused(launched, script, args, env):
    try:
        read = sizes(rs.read_job(script, args=args, env=env))
    except rs.InputError:
        return
    # A script that ends before its launch, as on an error, has no job to compare with.
    for has_flag in {False, "flag " in script}:
        assert launched(script, args, env, has_flag) in (read, None)


@settings(max_examples=150)
@given(scripts(FOLLOWED), ARGS, ENV)
def test_a_script_of_the_followed_constructs_is_never_refused(launched, script, args, env):
    if job := launched(script, args, env):
        assert sizes(rs.read_job(script, args=args, env=env)) == job
