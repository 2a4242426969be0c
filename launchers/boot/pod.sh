#!/bin/bash
# Makes a stock image ready for a job, then becomes sshd. Runs again whenever the pod restarts.
# $1 is the image's Python.
set -euo pipefail

python=$1
base=$STUDY_BASE

install_missing() {
    local missing=() headers
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [[ -x /usr/sbin/sshd ]] || missing+=(openssh-server)
    # Triton compiles its launchers when they are first used.
    command -v gcc >/dev/null || missing+=(gcc libc6-dev)
    [[ -e $headers/Python.h ]] || missing+=(python3-dev)
    ((${#missing[@]})) || return 0

    for pause in 1 2 4 8 16 32; do
        if apt-get update -qq && apt-get install -qq -y --no-install-recommends "${missing[@]}"; then
            return 0
        fi
        sleep "$pause"
        dpkg --configure -a || true
    done
    echo "Could not install ${missing[*]}." >&2
    return 1
}

# In a subshell, so that the private mask does not reach sshd.
install_keys() (
    umask 077
    base64 -d <<<"$STUDY_HOST_KEY" >"$base/host-key"
    echo "$STUDY_CLIENT_KEY" >"$base/authorized-keys"
)

install_keys
unset RUNPOD_API_KEY "${!STUDY_@}"
DEBIAN_FRONTEND=noninteractive install_missing

# Commands that arrive over SSH see nothing of the image's environment, not even its PATH.
ln -sf "$python" "$base/python"
env -0 >"$base/environment"
printf '%s\0' "$python" >"$base/command"

mkdir -p /run/sshd
exec env -i /usr/sbin/sshd -D -e -f /dev/null -h "$base/host-key" \
    -o "AuthorizedKeysFile=$base/authorized-keys" \
    -o AuthenticationMethods=publickey \
    -o DisableForwarding=yes \
    -o LogLevel=ERROR
