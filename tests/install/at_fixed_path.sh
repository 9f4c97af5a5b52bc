#!/bin/bash
# at_fixed_path.sh FIXED COMMAND...
# A compiler launcher. An installer unpacks the source under a new name each time, which defeats a
# compiler cache, so this runs the command with the source mounted at FIXED.
set -euo pipefail
fixed=$1
shift
source=${PWD%/build/*}

for argument in "$@"; do
  case $argument in
    */cmake_pch.hxx.cxx) sed -i "s|$source|$fixed|" "${argument%.cxx}" ;;
  esac
done
exec unshare --map-root-user --mount sh -c 'mount --bind "$1" "$2" && cd "$3" && shift 3 && exec "$@"' \
  sh "$source" "$fixed" "$fixed${PWD#"$source"}" "${@//"$source"/$fixed}"
