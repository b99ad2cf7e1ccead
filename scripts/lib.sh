# shellcheck shell=sh
# Shared by the scripts that find or install programs. They print a result on standard output, and all else on standard error.

root=$(cd "$(dirname "$0")/.." && pwd)

say() { echo "pglockorder set-up: $*" >&2; }
has() { command -v "$1" >/dev/null 2>&1; }
is_root() { [ "$(id -u)" = 0 ]; }
has_apt() { has apt-get && { is_root || sudo -n true 2>/dev/null; }; }

apt_install() {
	say "installing with apt: $*"
	as_root=
	is_root || as_root=sudo
	$as_root apt-get update -qq >&2
	$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >&2
}

# tools_dir prints the ignored folder for downloads. Under root the server runs as nobody, who may be shut out of the checkout.
tools_dir() {
	if [ ! -e "$root/.tools" ] && is_root && ! su nobody -s /bin/sh -c 'test -x "$0"' "$root" 2>/dev/null; then
		elsewhere=$(mktemp -d /var/tmp/pglockorder-tools.XXXXXX)
		chmod 755 "$elsewhere"
		ln -sfn "$elsewhere" "$root/.tools"
	fi
	mkdir -p "$root/.tools"
	(cd "$root/.tools" && pwd -P)
}

# conda_install NAME PACKAGE... makes the folder NAME among the tools.
conda_install() {
	prefix=$(tools_dir)/$1
	shift
	say "installing with micromamba into $prefix: $*"
	(umask 022 && micromamba create -q -y -p "$prefix" -c conda-forge --override-channels "$@" >&2)
}
