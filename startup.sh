#!/bin/sh
# Runs term-mcp from this clone, installing it on first use. With no arguments: `serve`.
set -eu
ROOT=$(cd "$(dirname "$0")" && pwd)
. "$ROOT/.ci/environment"
prepare product "$ROOT"
[ $# -gt 0 ] || set -- serve
[ ! -f "$ROOT/.env" ] || set -- --env-file "$ROOT/.env" "$@"
exec "$VENV/bin/term-mcp" "$@"
