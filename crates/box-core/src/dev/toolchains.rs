//! The toolchains that the user's PATH leads to.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::config::Caller;
use crate::paths::{Traced, is_system};
use crate::runtime;

/// If the directory above one on PATH has one of these, it is a toolchain's own, and all of it is needed.
const MARKS: [&str; 10] = [
    "Cellar",
    "bin/m2.conf",
    "conda-meta",
    "include/node",
    "init.d",
    "lib/modules",
    "lib/pkgconfig",
    "lib/rustlib",
    "pkg/tool",
    "pyvenv.cfg",
];
/// What may hold a registry's token there.
pub(crate) const SETTINGS: [&str; 4] = [".condarc", "conf/settings.xml", "etc/npmrc", "pip.conf"];
/// WSL puts its directories on PATH. Their programs cannot run in a box, and listing them is slow.
const WINDOWS: &str = "/mnt/c";
/// No more of one directory's links are followed.
const MAX_LINKS: usize = 256;

/// Where toolchains are, apart from PATH.
#[derive(Debug, Default)]
pub(crate) struct Homes {
    rustup: PathBuf,
    uv_pythons: PathBuf,
    others: Vec<PathBuf>,
}

impl Homes {
    pub fn new(caller: &Caller, home: &Path) -> Self {
        let var = |name| caller.var(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let data = var("XDG_DATA_HOME").unwrap_or_else(|| home.join(".local/share"));
        Self {
            rustup: var("RUSTUP_HOME").unwrap_or_else(|| home.join(".rustup")),
            uv_pythons: var("UV_PYTHON_INSTALL_DIR").unwrap_or_else(|| data.join("uv/python")),
            others: ["GOROOT", "JAVA_HOME"].into_iter().filter_map(var).collect(),
        }
    }
}

/// Nothing is in or by way of a place that `plantable` accepts, since a sandbox must not choose what it sees next.
pub(crate) fn find(
    search_path: &OsStr,
    homes: &Homes,
    home: &Path,
    plantable: &dyn Fn(&Traced) -> bool,
) -> Vec<Traced> {
    let trace = |path: &Path| Traced::new(path).ok().filter(|traced| !plantable(traced));
    let mut found: Vec<_> = homes.others.iter().filter_map(|path| trace(path)).collect();
    for written in
        std::env::split_paths(search_path).filter(|path| path.is_absolute() && !path.starts_with(WINDOWS))
    {
        found.extend(written.join("rustup").exists().then(|| trace(&homes.rustup)).flatten());
        let Some(directory) = trace(&written) else { continue };
        let (bin, is_own) = (directory.real.clone(), !is_system(&directory.real));
        found.push(directory);
        let Some(top) = bin.parent().filter(|_| is_own) else { continue };
        if top == home.join(".local") {
            found.extend(trace(&top.join("lib")));
        } else if top != home && (bin.ends_with("shims") || MARKS.iter().any(|mark| top.join(mark).exists()))
        {
            let python = trace(&top.join("bin/python")).filter(is_program);
            found.extend(python.iter().flat_map(|own| runtime::needs(own, search_path, plantable)));
            // That has found the parts of a virtual environment.
            found.extend(trace(top).filter(|_| !top.join("pyvenv.cfg").exists()).into_iter().chain(python));
            continue;
        }
        let links = bin.read_dir().into_iter().flatten().flatten();
        let links =
            links.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())).take(MAX_LINKS);
        for program in links.filter_map(|entry| trace(&entry.path())).filter(is_program) {
            if program.real.parent() != Some(&bin) {
                found.extend(runtime::needs(&program, search_path, plantable));
                found.push(program);
            }
        }
    }
    // One by one, so that uv can install others beside them.
    let pythons = homes.uv_pythons.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    found.extend(pythons.filter(|path| path.join("bin").exists()).filter_map(|path| trace(&path)));
    found
}

fn is_program(path: &Traced) -> bool {
    path.real.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
