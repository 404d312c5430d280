# Sourced by the scripts beside it: installs what they need beyond Rust, and names $target and $peer.

stage() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

stage "Tools"
if ! { command -v c++ && command -v mpirun && command -v ip && python3 -c 'import ensurepip'; } >/dev/null 2>&1; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root apt-get install -qq -y g++ iproute2 openmpi-bin python3-pip python3-venv
fi
{ cargo fmt --version && cargo clippy --version; } || rustup component add rustfmt clippy

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# Never activated, so that hasten finds or installs its PyTorch as it would for a user.
peer=$target/peer
if ! cmp -s .ci/requirements.txt "$peer/installed.txt"; then
  python3 -m venv --clear "$peer"
  "$peer/bin/pip" install --quiet --disable-pip-version-check -r .ci/requirements.txt
  cp .ci/requirements.txt "$peer/installed.txt"
fi

# MLflow and W&B have an environment of their own, so that Trainer and TRL do not find them and report to them.
trackers=$target/trackers
if ! cmp -s .ci/tracker-requirements.txt "$trackers/installed.txt"; then
  python3 -m venv --clear --without-pip "$trackers"
  "$peer/bin/pip" --python "$trackers/bin/python" install --quiet --no-compile --disable-pip-version-check -r .ci/tracker-requirements.txt
  cp .ci/tracker-requirements.txt "$trackers/installed.txt"
fi

# Puts one release of PyTorch in $target/torch-VERSION.
install_torch() {
  local environment=$target/torch-$1
  if [ ! -f "$environment/installed" ]; then
    python3 -m venv --clear "$environment"
    "$environment/bin/pip" install --quiet --no-compile --disable-pip-version-check "torch==$1"
    touch "$environment/installed"
  fi
}

# Puts the conda-forge package $2 in $target/$1.
install_program() {
  local environment=$target/$1
  if [ "$(cat "$environment/installed" 2>/dev/null)" != "$2" ]; then
    rm -rf "$environment"
    micromamba create --yes --quiet --prefix "$environment" -c conda-forge "$2"
    echo "$2" >"$environment/installed"
  fi
}

install_llama_cpp() { install_program llama-cpp 'llama.cpp=9222=cpu*'; }

# Makes the environment $1 with the package $2. It also sees the packages of any further environments, in order.
environment_with() {
  python3 -m venv --clear --without-pip "$1"
  "$peer/bin/pip" --python "$1/bin/python" install --quiet --disable-pip-version-check "$2"
  local others=("${@:3}") packages='import site; print(site.getsitepackages()[0])'
  for other in "${others[@]}"; do "$other/bin/python" -c "$packages"; done >"$("$1/bin/python" -c "$packages")/others.pth"
}
