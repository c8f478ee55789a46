//! AWS keys, from where AWS's own tools take them.

use std::collections::HashMap;
use std::path::Path;
use std::time::SystemTime;

use serde_json::Value as Json;

use super::command;
use super::secret::{BRIEFLY, Fetched, SecretError, Surroundings, Value, instant, read};

/// The variables of `box` that hold keys.
pub(super) const VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

/// What goes with a signing key.
#[derive(PartialEq)]
pub(super) struct Identity {
    pub key_id: String,
    pub token: Option<String>,
    pub region: Option<String>,
}

/// The settings in a file's section of one of these names.
fn section(path: &Path, names: &[&str]) -> Result<Option<HashMap<String, String>>, SecretError> {
    let text = if path.exists() { read(path)? } else { String::new() };
    let (mut settings, mut inside, mut nested) = (None::<HashMap<_, _>>, false, false);
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        if let Some((name, _)) = line.trim_start().strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (inside, nested) =
                (names.contains(&&*name.split_whitespace().collect::<Vec<_>>().join(" ")), false);
        } else if let Some((key, value)) = line.split_once('=')
            // Indented lines after a key with no value are one service's own settings.
            && inside && !(nested && line.starts_with([' ', '\t']))
        {
            nested = value.trim().is_empty();
            settings.get_or_insert_default().insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
        }
    }
    Ok(settings)
}

pub(super) fn fetch(
    profile: Option<&str>,
    credentials: &Path,
    config: &Path,
    surroundings: &Surroundings,
) -> Result<Fetched, SecretError> {
    let variable = |name| surroundings.caller.var(name).and_then(|value| value.to_str());
    let name = profile.or(variable("AWS_PROFILE")).unwrap_or("default");
    let qualified = format!("profile {name}");
    let configured = section(config, &[&qualified, if name == "default" { name } else { &qualified }])?;
    let sections: Vec<_> = [section(credentials, &[name])?, configured].into_iter().flatten().collect();
    let setting = |key: &str| sections.iter().find_map(|section| section.get(key)).map(String::as_str);
    let region = variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")).or(setting("region"));
    let value = |[key_id, key, token]: [Option<&str>; 3]| {
        let identity =
            Identity { key_id: key_id?.into(), token: token.map(Into::into), region: region.map(Into::into) };
        Some(Value { text: key?.into(), aws: Some(identity) })
    };

    let exported = profile.is_none().then(|| value(VARIABLES.map(variable))).flatten();
    let stored = || value(["aws_access_key_id", "aws_secret_access_key", "aws_session_token"].map(setting));
    let assumes_role = setting("role_arn").is_some();
    if let Some(value) = exported.or_else(|| stored().filter(|_| !assumes_role)) {
        return Ok((value, Some(SystemTime::now() + 2 * BRIEFLY)));
    }
    let words = match setting("credential_process").filter(|_| !assumes_role) {
        Some(line) => shlex::split(line).unwrap_or_default(),
        None if sections.is_empty() => return Err(SecretError::NoProfile(name.into())),
        // Roles, single sign-on and web identities are the command line's to resolve.
        None => ["aws", "configure", "export-credentials", "--profile", name].map(String::from).into(),
    };
    let json: Json = serde_json::from_slice(&command::run(&words, surroundings)?).unwrap_or_default();
    let value = value(["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|key| json[key].as_str()));
    Ok((
        value.ok_or(SecretError::Incomplete("`AccessKeyId` and `SecretAccessKey`"))?,
        instant(&json["Expiration"]),
    ))
}
