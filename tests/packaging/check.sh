#!/usr/bin/env bash
# Installs a wheel, an sdist and the last commit, each into a clean environment, and uses each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cd "$checkout"
.venv/bin/maturin build --quiet --release --out "$scratch/dist"
.venv/bin/maturin sdist --out "$scratch/dist"

cd "$scratch"
for source in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
    rm -rf env copies
    "$checkout/.venv/bin/python" -m venv env
    env/bin/pip install --quiet "$source"
    env/bin/railsim compare --gpus 64 --model llama3-8b --global-batch 64 --report report.html
    env/bin/railsim notebooks copies >/dev/null
    test -s copies/01_tour.ipynb
    test -f env/lib/*/site-packages/railsim/py.typed
    test -f env/lib/*/site-packages/railsim/_core.pyi
    echo "works: $source"
done

# The tests again, on the oldest version of each dependency that the wheel admits.
wheel=$(echo dist/*.whl)
sed -nE '/extra == .dev/d; s/^Requires-Dist: ([^ ;]+) ?>= ?([0-9.]+).*/\1==\2/p' \
    env/lib/*/site-packages/railsim-*.dist-info/METADATA >oldest.txt
test -s oldest.txt
"$checkout/.venv/bin/python" -m venv oldest
oldest/bin/pip install --quiet --constraint oldest.txt "${wheel}[dask,lab]" \
    furo hypothesis myst-nb nbclient pytest pytest-timeout pytest-xdist sphinx sphinx-external-toc
cd "$checkout"
# Chakra's own package needs a later protobuf. Other tests read and write its format without it.
"$scratch/oldest/bin/pytest" -q -n 2 --dist loadfile -p no:cacheprovider \
    --ignore tests/formats/test_chakra.py
echo "works: the oldest dependencies"
