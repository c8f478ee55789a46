//! The package of an `npx` or `uvx` server, which is installed in one sandbox and run in another.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::{Caller, Process, Programs};
use crate::host::{HOST_LOOPBACK, Host, HostPattern};
use crate::source::Mistake;
use crate::text::sha256_hex;

/// Where a package is in the home of both sandboxes.
pub const PACKAGE_DIRECTORY: &str = ".box-package";

/// Each list of options has those that stand alone, and then those that take a value.
const NPX_DROPPED: [&str; 2] =
    ["-y --yes -q --quiet --silent --no-install --prefer-offline --prefer-online", ""];
const NPX_KEPT: [&str; 2] = ["--ignore-scripts", "--registry"];
const UVX_DROPPED: [&str; 2] =
    ["-q --quiet --isolated --refresh -n --no-cache --native-tls -U --upgrade", ""];
const UVX_KEPT: [&str; 2] = [
    "--no-build --no-index",
    "-w --with -p --python --index --default-index -i --index-url --extra-index-url --prerelease --index-strategy -f --find-links",
];
const NPM_REGISTRIES: [&str; 2] = ["npm_config_registry", "NPM_CONFIG_REGISTRY"];
const UV_REGISTRIES: [&str; 4] = ["UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"];

#[derive(Clone, Debug)]
pub struct Package {
    /// `npx` or `uvx`, as it was written.
    launcher: PathBuf,
    options: Vec<String>,
    specifications: Vec<String>,
    /// `None` if it is the package's only program.
    program: Option<String>,
    args: Vec<String>,
}

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|own| own == word)
}

impl Package {
    /// `None` for any other command.
    pub(super) fn of(command: &[String]) -> Result<Option<Self>, Mistake> {
        let Some(launcher) = command.first().map(PathBuf::from) else { return Ok(None) };
        let (dropped, kept, source) = match launcher.file_name().and_then(|name| name.to_str()) {
            Some("npx") => (NPX_DROPPED, NPX_KEPT, "-p --package"),
            Some("uvx") => (UVX_DROPPED, UVX_KEPT, "--from"),
            _ => return Ok(None),
        };
        let (mut options, mut specifications, mut words) = (Vec::new(), Vec::new(), command[1..].iter());
        let missing = || Mistake::new("it names no package", "add the package after the options");
        let first = loop {
            let word = words.next().ok_or_else(missing)?;
            let (option, attached) =
                word.split_once('=').map_or((&**word, None), |(own, value)| (own, Some(value)));
            let mut value = || {
                attached.or_else(|| words.next().map(String::as_str)).map(String::from).ok_or_else(missing)
            };
            match option {
                _ if !word.starts_with('-') => break word,
                _ if word == "--" || lists(dropped[0], option) => {}
                _ if lists(source, option) => specifications.push(value()?),
                _ if lists(kept[0], option) => options.push(word.clone()),
                _ if lists(kept[1], option) => options.extend([option.into(), value()?]),
                _ => {
                    let cause =
                        format!("box fetches the package itself, and does not know the option `{option}`");
                    return Err(Mistake::new(cause, "remove it, or install the server and name its program"));
                }
            }
        };
        let mut package = Self {
            launcher,
            options,
            specifications,
            program: Some(first.clone()),
            args: words.cloned().collect(),
        };
        if package.specifications.is_empty() {
            package.specifications.push(first.clone());
            package.program = (!package.is_npm()).then(|| package.name().into());
        }
        Ok(Some(package))
    }

    fn is_npm(&self) -> bool {
        self.launcher.ends_with("npx")
    }

    /// Without its scope, version or extras.
    pub(super) fn name(&self) -> &str {
        let last =
            self.program.as_ref().unwrap_or(&self.specifications[0]).rsplit('/').next().unwrap_or_default();
        last.split(['@', '=', '<', '>', '[', '~', '#', '!']).next().unwrap_or_default()
    }

    /// What stays the same from one version of it to the next.
    pub(super) fn lineage(&self) -> String {
        let own = &self.specifications[0];
        let end = own
            .get(1..)
            .and_then(|rest| rest.find(['@', '=', '<', '>', '~', '!']))
            .map_or(own.len(), |end| end + 1);
        format!("{} {}", self.is_npm(), &own[..end])
    }

    /// The sandbox that installs it, which has no grant, secret or variable of the server's.
    /// It finds its own home at `own_home`.
    pub fn installer(&self, server: &Process, caller: &Caller, home: &Path, own_home: &Path) -> Process {
        let directory = own_home.join(PACKAGE_DIRECTORY).to_string_lossy().into_owned();
        let mut process = Process { programs: Programs::Any, ..Process::default() };
        let setting =
            |name: &str| server.env.get(name).cloned().or_else(|| Some(caller.var(name)?.to_str()?.into()));
        let mut env = BTreeMap::new();
        let (program, words, registries): (_, &[&str], &[&str]) = if self.is_npm() {
            env.extend(npmrc_registry(home).map(|url| (NPM_REGISTRIES[0].to_owned(), url)));
            (
                "npm",
                &["install", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", &directory],
                &NPM_REGISTRIES,
            )
        } else {
            for (name, place) in
                [("UV_TOOL_DIR", "tools"), ("UV_TOOL_BIN_DIR", "bin"), ("UV_PYTHON_INSTALL_DIR", "python")]
            {
                process.env.insert(name.into(), format!("{directory}/{place}"));
            }
            (
                "uv",
                &["tool", "install", "--quiet", "--force", "--no-cache", "--compile-bytecode"],
                &UV_REGISTRIES,
            )
        };
        env.extend(registries.iter().filter_map(|name| {
            Some((name.replace("NPM_CONFIG_REGISTRY", NPM_REGISTRIES[0]), setting(name)?))
        }));
        let mut reachable = |word: &String| {
            let (url, host) = registry(word);
            process.hosts.extend(host);
            url
        };
        let options: Vec<_> = self.options.iter().map(&mut reachable).collect();
        let env: Vec<_> = env.iter().map(|(name, url)| (name.clone(), reachable(url))).collect();
        process.env.extend(env);
        process.command = vec![self.launcher.with_file_name(program).to_string_lossy().into_owned()];
        process.command.extend(words.iter().map(|word| word.to_string()).chain(options).chain(["--".into()]));
        process.command.extend(self.specifications.iter().cloned());
        process.instance =
            Some(sha256_hex(format!("{:?}{:?}", process.command, process.env).as_bytes())[..12].to_owned());
        process
            .env
            .extend(server.env.get_key_value("PATH").map(|(name, value)| (name.clone(), value.clone())));
        process
    }

    /// The server's command, once the package is in `installed` on the host.
    pub fn command(&self, installed: &Path, home: &Path) -> Option<Vec<String>> {
        let program =
            self.program.clone().or_else(|| only_program(installed)).filter(|name| !name.contains('/'))?;
        let directory = if self.is_npm() { "node_modules/.bin" } else { "bin" };
        let program =
            home.join(PACKAGE_DIRECTORY).join(directory).join(program).to_string_lossy().into_owned();
        Some([program].into_iter().chain(self.args.iter().cloned()).collect())
    }

    /// The program that runs what is installed, if that is not part of it.
    pub fn interpreter(&self) -> Option<PathBuf> {
        self.is_npm().then(|| self.launcher.with_file_name("node"))
    }
}

/// As npx chooses: the one program of the package, or the one that is named after it.
fn only_program(installed: &Path) -> Option<String> {
    let read = |path: PathBuf| serde_json::from_slice::<Json>(&crate::git::read(&path)?).ok();
    let name = read(installed.join("package.json"))?["dependencies"].as_object()?.keys().next()?.clone();
    let own = name.rsplit('/').next()?;
    let modules = installed.join("node_modules");
    let manifest = Some(crate::git::join(&modules, &name)).filter(|package| package.starts_with(&modules))?;
    match &read(manifest.join("package.json"))?["bin"] {
        Json::Object(programs) if !programs.contains_key(own) => {
            let (first, file) = programs.iter().next()?;
            programs.values().all(|other| other == file).then(|| first.clone())
        }
        Json::Null => None,
        _ => Some(own.into()),
    }
}

fn npmrc_registry(home: &Path) -> Option<String> {
    let text = crate::SourceFile::read(&home.join(".npmrc")).ok()?.text;
    text.lines().rev().find_map(|line| {
        Some(line.trim().strip_prefix("registry")?.trim_start().strip_prefix('=')?.trim().into())
    })
}

/// If `word` is a registry's URL: that URL without a login and as a sandbox reaches it, and its host.
fn registry(word: &str) -> (String, Option<HostPattern>) {
    let parse = || {
        let (scheme, rest) = word.split_once("://")?;
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let place = authority.rsplit('@').next()?;
        let (name, port) =
            place.split_at(place.rfind(':').filter(|_| !place.ends_with(']')).unwrap_or(place.len()));
        let local =
            name == "localhost" || Host::parse(name)?.address().is_some_and(|address| address.is_loopback());
        let place = format!("{}{port}", if local { HOST_LOOPBACK } else { name });
        let default = if scheme.ends_with("https") { ":443" } else { ":80" };
        let host =
            HostPattern::parse(&format!("{place}{}", if port.is_empty() { default } else { "" })).ok()?;
        Some((format!("{scheme}://{place}{path}"), Some(host)))
    };
    parse().unwrap_or((word.into(), None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launchers_words_are_told_apart() {
        for (line, expected) in [
            ("npx -y @scope/files@1.2 -y /data", r#"files ["@scope/files@1.2"] None [] ["-y", "/data"]"#),
            ("npx --package=a -p b -- tool x", r#"tool ["a", "b"] Some("tool") [] ["x"]"#),
            (
                "uvx -p 3.12 git-server@latest -v",
                r#"git-server ["git-server@latest"] Some("git-server") ["-p", "3.12"] ["-v"]"#,
            ),
            (
                "uvx --from=kit[cli]==2 --with x serve",
                r#"serve ["kit[cli]==2"] Some("serve") ["--with", "x"] []"#,
            ),
        ] {
            let own = Package::of(&line.split(' ').map(String::from).collect::<Vec<_>>()).unwrap().unwrap();
            let described = format!(
                "{} {:?} {:?} {:?} {:?}",
                own.name(),
                own.specifications,
                own.program,
                own.options,
                own.args
            );
            assert_eq!(described, expected);
        }
    }
}
