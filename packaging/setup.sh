# Sourced by the scripts beside it. Makes .venv and installs what is missing, saying so first.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
qt_packages=(
    libegl1 libgl1 libglib2.0-0 libdbus-1-3 libfontconfig1 libxkbcommon-x11-0 fonts-dejavu-core
    libxcb-{cursor0,icccm4,image0,keysyms1,randr0,render-util0,shape0,xkb1}
)

say() { echo "slabcut: $*" >&2; }

apt_install() {
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    say "installing system packages with ${sudo[*]:+sudo }apt-get: $*"
    "${sudo[@]}" apt-get update -qq &&
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

install_qt_libraries() {
    if ! command -v apt-get >/dev/null; then
        [ -d "$venv" ] || say "if the window does not open, install your system's equivalents of: ${qt_packages[*]}"
        return
    fi
    local package missing=()
    for package in "${qt_packages[@]}"; do
        # Newer releases add "t64" to some names.
        [[ $(dpkg-query -W -f '${db:Status-Abbrev}' "$package" "${package}t64" 2>/dev/null) == *ii* ]] || missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}" || say "that failed; Qt may not start without: ${missing[*]}"
}

# need_commands COMMAND:PACKAGE ...
need_commands() {
    local pair missing=()
    for pair; do command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

# make_venv DIRECTORY
make_venv() {
    local python
    for python in python3 python3.{14,13,12,11} python; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
        "$python" -c 'import ensurepip' 2>/dev/null ||
            apt_install "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
        say "making a Python environment in $1"
        "$python" -m venv --clear "$1"
        return
    done
    say "Python 3.11 or later is needed."
    exit 1
}

has_nvidia_driver() {
    [ -e /proc/driver/nvidia/version ] || [ -e /dev/nvidiactl ] || [ -e /usr/lib/wsl/lib/libcuda.so.1 ]
}

# The two GPU extras cannot share an environment, so stay with the one that is there.
gpu_extra() {
    if compgen -G "$venv/lib/*/site-packages/cupy_cuda13x-*" >/dev/null; then echo gpu-cuda13; else echo gpu; fi
}

# set_up [EXTRAS]: the extras are a comma list from pyproject.toml.
set_up() {
    install_qt_libraries
    [ -x "$venv/bin/python" ] && [ -x "$venv/bin/pip" ] || make_venv "$venv"
    local extras stamp=$venv/installed-${1:-base}
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        say "installing slabcut and its Python packages${1:+ (with $1)} into $venv"
        "$venv/bin/python" -m pip install --quiet --editable "$root${1:+[$1]}" || return
        # Otherwise Python, started beside a clone named slabcut, would import that directory as an empty package.
        echo "$root/packaging/root" >"$(echo "$venv"/lib/python*/site-packages)/slabcut-root.pth"
        for extras in ${1:-} $(tr , ' ' <<<"${1:-} base"); do cp "$root/pyproject.toml" "$venv/installed-$extras"; done
    fi
}

set_up_tests() {
    export PIP_COMPILE=0 # the tests import few of the installed modules
    if [ "$(uname)" = Linux ]; then
        # With no GPU, the GPU tests run the kernels under g++ and check our calls against CuPy and nvCOMP.
        need_commands g++:g++
        set_up "dev,$(gpu_extra)"
    else
        set_up dev
    fi
}
