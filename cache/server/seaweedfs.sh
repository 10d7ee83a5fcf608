#!/usr/bin/env bash
# Serves a shared cache over S3 from the folder DIR, until it is stopped.
#   cache/server/seaweedfs.sh DIR [ADDRESS:PORT]
# The first start writes two files for clients to source: DIR/write.env and DIR/read.env.
# SeaweedFS's own parts take the next seven ports. They have no authentication, and stay on loopback,
# but for the last, which shares ADDRESS: let only PORT through a firewall.
set -euo pipefail
umask 077
listen=${2:-127.0.0.1:8480}
address=${listen%:*} port=${listen##*:}
mkdir -p "${1:?Usage: $0 DIR [ADDRESS:PORT]}/data"
cd "$1"
command -v weed > /dev/null || { echo "weed is not on PATH. It is in conda-forge's seaweedfs." >&2; exit 1; }

for role in read write; do
    [ -s $role.secret ] || od -An -N16 -tx1 /dev/urandom | tr -d ' \n' > $role.secret
    cat > $role.env <<END
export IPUBUILD_REMOTE=s3://ipubuild
export AWS_ENDPOINT_URL=http://$listen
export AWS_REGION=us-east-1
export AWS_ACCESS_KEY_ID=ipubuild-$role
export AWS_SECRET_ACCESS_KEY=$(cat $role.secret)
END
done
echo 'export IPUBUILD_REMOTE_MODE=read-only' >> read.env
echo 'export IPUBUILD_REMOTE_MODE=read-write' >> write.env
# An administrator's first upload creates the bucket.
cat > identities.json <<END
{"identities": [
  {"name": "write", "actions": ["Admin", "Read", "List", "Write"],
   "credentials": [{"accessKey": "ipubuild-write", "secretKey": "$(cat write.secret)"}]},
  {"name": "read", "actions": ["Read", "List"],
   "credentials": [{"accessKey": "ipubuild-read", "secretKey": "$(cat read.secret)"}]}
]}
END

echo "Serving s3://ipubuild at http://$listen. To use it: . $PWD/write.env"
exec weed -logtostderr server -dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
    -master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0 \
    -master.port=$((port + 1)) -master.port.grpc=$((port + 2)) \
    -volume.port=$((port + 3)) -volume.port.grpc=$((port + 4)) \
    -filer.port=$((port + 5)) -filer.port.grpc=$((port + 6)) \
    -filer.localSocket=filer.sock -s3.localSocket=s3.sock \
    -s3 -s3.config=identities.json -s3.iam=false -s3.port.iceberg=0 \
    -s3.ip.bind="$address" -s3.port="$port" -s3.port.grpc=$((port + 7))
