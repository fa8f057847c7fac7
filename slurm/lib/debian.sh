# Unpacks Debian's packages, of any release, without installing them.
# apt works on a state of its own in $work, so the machine's sources and lists stay as they are.

debian_mirror() {
    local known
    known=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' || true)
    known=${DEBIAN_MIRROR:-${known%%$'\n'*}}
    [[ $known ]] || fail "apt knows no mirror of Debian; set DEBIAN_MIRROR to the URL of one"
    echo "$known"
}

run_apt() {
    (cd "$work/debs" && apt-get --config-file "$work/apt.conf" --quiet "$@") &>"$work/apt.log" ||
        fail "the download failed, and nothing of it is kept; try again. apt-get $1 said:
$(tail -n 8 "$work/apt.log")"
}

# use_release SUITE: choose the release that the two functions below take from.
use_release() {
    local mirror keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    mirror=$(debian_mirror)
    mkdir -p "$work"/{lists/partial,debs/partial,no-sources}
    echo "deb [signed-by=$keyring] $mirror $1 main" >"$work/sources.list"
    touch "$work/installed"
    cat >"$work/apt.conf" <<END
Dir::Etc::SourceList "$work/sources.list";
Dir::Etc::SourceParts "$work/no-sources";
Dir::State "$work";
Dir::State::Lists "$work/lists";
Dir::State::status "$work/installed";
Dir::Cache "$work";
Dir::Cache::Archives "$work/debs";
Acquire::Languages "none";
Acquire::Retries "3";
APT::Sandbox::User "$(id -un)";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
END
    run_apt update --error-on=any
}

# unpack_alone FOLDER PACKAGE...
unpack_alone() {
    run_apt download "${@:2}"
    extract "$1"
}

# unpack FOLDER PACKAGE...: unpack them with their dependencies, down to the C library.
unpack() {
    run_apt install --yes --download-only --no-install-recommends "${@:2}"
    extract "$1"
}

extract() {
    local deb
    for deb in "$work"/debs/*.deb; do
        dpkg-deb --fsys-tarfile "$deb" | tar --extract --keep-directory-symlink --directory "$1" ||
            fail "${deb##*/} is damaged, and nothing of the download is kept; try again"
    done
}
