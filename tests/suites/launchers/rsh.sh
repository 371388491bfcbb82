#!/bin/sh
# Stands in for ssh: rsh.sh HOST COMMAND... runs the command here, under that host's name.
host=$1
shift
exec unshare --uts sh -c "hostname $host; $*"
