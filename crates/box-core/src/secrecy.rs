//! Guesses which words of a command or an environment are secrets.

use std::path::Path;

const NAMES: &str = "apikey auth authorization bearer cookie credential credentials dsn key pass passphrase passwd password \
                     pat pwd secret session token";
const SWITCHES: [&str; 8] = ["true", "false", "yes", "no", "on", "off", "enabled", "disabled"];

fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|word| {
        NAMES.split(' ').any(|own| own == word)
            || ["key", "password", "secret", "token"].iter().any(|end| word.ends_with(end))
    })
}

/// `name` is that of its variable or option. A path is not one, whatever it leads to.
pub fn is_secret(name: &str, value: &str) -> bool {
    let is_path = value.starts_with("~/")
        || (value.starts_with('/') && Path::new(value).parent().is_some_and(Path::exists));
    let is_setting = value.len() < 4 || SWITCHES.contains(&&*value.to_ascii_lowercase());
    let random = |run: &str| {
        run.len() >= 20 && run.contains(|c: char| c.is_ascii_digit()) && run.contains(char::is_alphabetic)
    };
    let is_uuid = |run: &str| run.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    // As in `Password=…`, `"apiKey": …` or `Authorization: …`.
    let labelled = value.split_inclusive([':', '=']).any(|part| {
        let label = part.strip_suffix([':', '=']).map(|before| before.trim_end_matches(['"', ' ']));
        label
            .and_then(|label| label.rsplit(['"', ' ', ';', '&', '?', ',', '/']).next())
            .is_some_and(names_a_secret)
    });
    let rest = value.split_once("://").map_or(value, |(_, rest)| rest);
    let has_login = rest
        .split_once('@')
        .is_some_and(|(login, _)| !login.contains('/') && (login.contains(':') || rest != value));
    !is_path
        && !is_setting
        && (names_a_secret(name)
            || labelled
            || has_login
            || (rest != value && rest.contains('?'))
            || value.split(|c: char| !c.is_ascii_alphanumeric()).any(random)
            || value.split(|c: char| !c.is_ascii_hexdigit() && c != '-').any(is_uuid))
}

/// The part of the word at `index` that is a secret, if any is.
pub fn secret_in(command: &[String], index: usize) -> Option<&str> {
    let (word, before) = (command.get(index)?, command.get(index.checked_sub(1)?)?);
    let (option, value) = match word.split_once('=').filter(|(name, _)| !name.contains([':', ';', '{', ' ']))
    {
        Some(pair) => pair,
        // `-p` is as often a port or a package.
        None if before == "-p" && !command[0].ends_with('x') && word.parse::<u16>().is_err() => {
            ("password", &**word)
        }
        None if before.starts_with("--") && !before.contains('=') => (&**before, &**word),
        None => ("", &**word),
    };
    (!value.starts_with(['-', '@']) && is_secret(option, value)).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_settings() {
        const UUID: &str = "0b1d5c9e-3f4a-4c7e-9a21-6d8e5f0a7b3c";
        for (name, value, expected) in [
            ("--header", "Authorization: Bearer sk-live", true),
            ("--config", r#"{"apiKey":"abc"}"#, true),
            ("DB", "Server=db;Password=Hunter2;", true),
            ("MYSQL_URL", "root:hunter2@tcp(db:3306)/x", true),
            ("DB_PASSWORD", "admin", true),
            ("ACCESSTOKEN", "abcdef", true),
            ("", &format!("https://example.com/{UUID}/mcp"), true),
            ("AUTHOR", "Jane Doe", false),
            ("OAUTH_ENABLED", "enabled", false),
            ("", "server@1.2.3", false),
            ("", "https://example.com:8443/mcp", false),
            ("KEY_FILE", "/etc/key.pem", false),
        ] {
            assert_eq!(is_secret(name, value), expected, "{name} {value}");
        }
    }
}
