#!/usr/bin/env bash
# Serves a shared cache over HTTP from the folder DIR, until it is stopped.
#   cache/server/nginx.sh DIR [ADDRESS:PORT]
# The first start writes two files for clients to source: DIR/write.env and DIR/read.env.
set -euo pipefail
umask 077
here=$(cd "$(dirname "$0")" && pwd)
listen=${2:-127.0.0.1:8470}
mkdir -p "${1:?Usage: $0 DIR [ADDRESS:PORT]}"/{data,temporary}
cd "$1"
PATH=$PATH:/usr/sbin
command -v nginx > /dev/null || { echo "nginx is not installed. On Debian: apt-get install nginx" >&2; exit 1; }

: > tokens.conf
for role in read write; do
    [ -s $role.token ] || od -An -N16 -tx1 /dev/urandom | tr -d ' \n' > $role.token
    token=$(cat $role.token)
    basic=$(printf 'ipubuild:%s' "$token" | base64)
    printf '"Bearer %s" %s;\n"Basic %s" %s;\n' "$token" $role "$basic" $role >> tokens.conf
    printf 'export IPUBUILD_REMOTE=http://%s\nexport IPUBUILD_REMOTE_TOKEN=%s\n' "$listen" "$token" > $role.env
done
echo 'export IPUBUILD_REMOTE_MODE=read-only' >> read.env
echo 'export IPUBUILD_REMOTE_MODE=read-write' >> write.env
echo "listen $listen;" > listen.conf
cp "$here/nginx.conf" nginx.conf

echo "Serving http://$listen. To use it: . $PWD/write.env"
# Under root, nginx's workers would otherwise become a user who cannot enter this folder.
user=$([ "$(id -u)" != 0 ] || echo "user root $(id -gn);")
exec nginx -p "$PWD" -c nginx.conf -e stderr ${user:+-g "$user"}
