//! What box knows about particular programs.

const SHELLS: &str = "ash bash dash ksh sh zsh";

const UTILITIES: &str = "\
    [ arch awk b2sum base32 base64 basename basenc cat chgrp chmod chown cksum comm cp csplit curl \
    cut date dd df dir dircolors dirname du echo egrep env expand expr factor false fgrep find fmt \
    fold gawk grep groups head hostid id install join jq kill link ln logname ls mawk md5sum mkdir \
    mkfifo mknod mktemp mv nice nl nohup nproc numfmt od paste pathchk pr printenv printf ptx pwd \
    python python3 readlink realpath rm rmdir sed seq sha1sum sha224sum sha256sum sha384sum \
    sha512sum shred shuf sleep sort split stat stdbuf stty sum sync tac tail tee test timeout touch \
    tr true truncate tsort tty uname unexpand uniq unlink users vdir wc who whoami xargs yes";

/// Programs that run whatever their arguments name.
const LAUNCHERS: &str = "\
    bun bunx cargo deno docker dotnet env go java node npm npx perl pipx pnpm podman python python3 \
    ruby uv uvx yarn";

/// Global options whose value is the next word.
const VALUE_OPTIONS: &[(&str, &str)] = &[
    (
        "aws",
        "--ca-bundle --cli-connect-timeout --cli-read-timeout --color --endpoint-url --output --profile --query --region",
    ),
    ("cargo", "-C -Z --color --config"),
    ("docker podman", "-H -c -l --config --context --host --log-level --tlscacert --tlscert --tlskey"),
    ("gh", "-R --repo"),
    (
        "git",
        "-C -c --attr-source --config-env --git-dir --namespace --shallow-file --super-prefix --work-tree",
    ),
    ("go", "-C"),
    (
        "helm kubectl",
        "-n -s -v --as --cluster --context --kube-context --kubeconfig --namespace --server --token --user",
    ),
    ("make", "-C -I -W -f -o --directory --file --makefile"),
    ("npm", "-C -w --cache --loglevel --prefix --registry --tag --userconfig --workspace"),
    ("pip pip3", "--cache-dir --cert --log --proxy --python --retries --timeout"),
    ("pnpm yarn", "-C -F --cwd --dir --filter --registry"),
    ("uv", "--cache-dir --color --config-file --directory --project"),
];

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// `python3.12` is `python3`.
fn unversioned(name: &str) -> &str {
    match name.split_once('.') {
        Some((stem, version)) if version.bytes().all(|byte| byte.is_ascii_digit()) => stem,
        _ => name,
    }
}

pub fn is_shell(program: &std::path::Path) -> bool {
    program.file_name().and_then(|name| name.to_str()).is_some_and(|name| lists(SHELLS, name))
}

pub(crate) fn is_standard_utility(name: &str) -> bool {
    lists(SHELLS, name) || lists(UTILITIES, unversioned(name))
}

/// Whether the name has other uses than the one server that a table starts with it.
pub fn is_general_purpose(name: &str) -> bool {
    is_standard_utility(name) || lists(LAUNCHERS, name) || name == "git"
}

/// The first word past the global options.
pub(super) fn subcommand<'a>(program: &str, args: &'a [String]) -> Option<&'a str> {
    let options = VALUE_OPTIONS.iter().find(|(programs, _)| lists(programs, program));
    let mut words = args.iter();
    while let Some(word) = words.next() {
        if !word.starts_with(['-', '+']) {
            return Some(word);
        }
        if options.is_some_and(|(_, options)| lists(options, word)) {
            words.next();
        }
    }
    None
}

/// Each option by itself and without its value, so that `-uf` gives `-u` and `-f`.
pub(super) fn options(args: &[String]) -> Vec<String> {
    let mut options = std::collections::BTreeSet::new();
    for word in args.iter().take_while(|word| *word != "--") {
        match word.strip_prefix('-') {
            Some(long) if long.starts_with('-') => options.extend(word.split('=').next().map(String::from)),
            letters => options.extend(
                letters
                    .unwrap_or_default()
                    .chars()
                    .take_while(char::is_ascii_alphanumeric)
                    .map(|letter| format!("-{letter}")),
            ),
        }
    }
    options.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subcommand_follows_the_global_options() {
        for (command, expected) in [
            ("git push", Some("push")),
            ("git -C x -c a=b --git-dir=y --no-pager push -f", Some("push")),
            ("git --git-dir push status", Some("status")),
            ("cargo +nightly --color always test", Some("test")),
            ("python3 -m pytest", Some("pytest")),
            ("git --version", None),
        ] {
            let words: Vec<_> = command.split(' ').map(String::from).collect();
            assert_eq!(subcommand(&words[0], &words[1..]), expected, "{command}");
        }
    }
}
