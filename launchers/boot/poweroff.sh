#!/bin/sh
# Powers the machine off at its deadline, or a hold after it has nothing left to do. Started early
# in every boot, apart from vm.sh. Only for a machine that is deleted when it powers off.
deadline=$1 hold=$2 patience=$3 base=$4
used=$(date +%s)

hold_from() { [ $(($1 + hold + 1)) -ge "$deadline" ] || deadline=$(($1 + hold + 1)); }

[ ! -e "$base/started" ] || hold_from "$(date +%s)" # a reboot has ended the job
while [ "$(date +%s)" -lt "$deadline" ]; do
    for file in "$base/job/exit-code" "$base/failed"; do
        [ ! -e "$file" ] || hold_from "$(date -r "$file" +%s)"
    done
    [ ! -e "$base/uploading" ] || used=$(date -r "$base/uploading" +%s)
    [ -e "$base/started" ] || [ "$(date +%s)" -le $((used + patience)) ] || break
    sleep 1
done

systemctl poweroff --force
sleep 60
poweroff --force
