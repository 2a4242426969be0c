#!/bin/bash
# Functions that pod.sh and vm.sh share.

retry() {
    local pause
    for pause in 1 2 4 8 16 32; do
        "$@" && return
        sleep "$pause"
    done
    "$@"
}

# Waits for an update that is under way, and upgrades nothing: a new driver library over the loaded
# module would take the GPU away.
try_install() {
    export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
    apt-get update -qq || true # one dead repository must not bar the others
    apt-get install -qq -y --no-install-recommends --no-upgrade -o DPkg::Lock::Timeout=600 "$@" &&
        return
    dpkg --configure -a || true
    return 1
}

install_packages() {
    (($#)) || return 0
    retry try_install "$@" && return
    echo "Could not install $*." >&2
    return 1
}

# Triton compiles its launchers when they are first used. $1 is the Python that will run it.
missing_for_triton() {
    [[ $(command -v gcc) && -e /usr/include/stdlib.h ]] || printf '%s\n' gcc libc6-dev
    [[ -e $("$1" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
        echo python3-dev
}
