//! What a server's program needs beside its own file, where that is installed outside the system's trees.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::config::search;
use crate::paths::Traced;

/// The paths that `program` cannot start without. None of them is in a place that `plantable` accepts,
/// since a sandbox must not choose what another one sees.
pub(crate) fn needs(
    program: &Traced,
    search_path: &OsStr,
    plantable: &dyn Fn(&Traced) -> bool,
) -> Vec<Traced> {
    let trace = |path: &Path| Traced::new(path).ok().filter(|traced| !plantable(traced));
    if plantable(program) {
        return Vec::new();
    }
    let mut needed = Vec::new();
    // The outermost, which also holds the package's dependencies.
    if let Some(modules) = program.real.ancestors().filter(|place| place.ends_with("node_modules")).last() {
        needed.extend(trace(modules));
        needed.extend(
            search("node".as_ref(), search_path)
                .find(|node| node.is_absolute())
                .and_then(|node| trace(&node)),
        );
    }
    // A virtual environment is recognised from where its program was found, or from any link on the way.
    let places = program.links.iter().map(|link| &link.path).chain([&program.real]);
    let mut prefixes = places.filter_map(|place| place.parent().filter(|bin| bin.ends_with("bin"))?.parent());
    if let Some(environment) = prefixes.find(|prefix| prefix.join("pyvenv.cfg").is_file()).and_then(trace) {
        // By its parts, since it may have been made in a project's own directory.
        let parts = ["bin", "bin/python", "etc", "include", "lib", "lib64", "pyvenv.cfg", "share"];
        needed.extend(parts.iter().filter_map(|part| trace(&environment.real.join(part))));
    }
    let libraries = needed.iter().chain([program]).filter_map(|own| trace(&library(&own.real)?));
    needed.extend(libraries.collect::<Vec<_>>());
    needed
}

/// The `lib` beside an interpreter's `bin`, if Python's own modules or most of Node are in it.
fn library(interpreter: &Path) -> Option<PathBuf> {
    let (name, library) = (interpreter.file_name()?.to_str()?, interpreter.parent()?.parent()?.join("lib"));
    let is_node = |entry: std::fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"libnode.so");
    let needed = match name {
        "node" => library.read_dir().ok()?.flatten().any(is_node),
        _ => name.starts_with("python3.") && library.join(name).join("os.py").is_file(),
    };
    needed.then_some(library)
}
