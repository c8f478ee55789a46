//! The one spelling of a URL's path that policy sees.

/// With unreserved escapes decoded and the others in capitals, which means the same to any server. Also whether all were well formed.
pub fn unescaped(written: &str) -> (String, bool) {
    let mut pieces = written.split('%');
    let (mut decoded, mut is_sound) = (pieces.next().unwrap_or_default().to_owned(), true);
    for piece in pieces {
        let escape =
            piece.split_at_checked(2).filter(|(digits, _)| digits.bytes().all(|b| b.is_ascii_hexdigit()));
        is_sound &= escape.is_some();
        let (digits, rest) = escape.unwrap_or(("", piece));
        match u8::from_str_radix(digits, 16) {
            Ok(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => decoded.push(byte.into()),
            _ => decoded.extend(["%", &digits.to_ascii_uppercase()]),
        }
        decoded.push_str(rest);
    }
    (decoded, is_sound)
}

/// Decodes unreserved escapes and removes dot segments.
pub fn canonical(written: &str) -> Result<String, &'static str> {
    // Decoding around a malformed escape could make a new one.
    let (mut decoded, true) = unescaped(written.strip_prefix('/').ok_or("its path does not start with `/`")?)
    else {
        return Err("its path has a bad `%` escape");
    };
    if !decoded.split('/').any(|segment| segment == "." || segment.contains("..")) {
        decoded.insert(0, '/');
        return Ok(decoded);
    }
    let mut segments = Vec::new();
    for segment in decoded.split('/') {
        match segment {
            "." => {}
            ".." => drop(segments.pop()),
            segment if climbs(segment) => {
                return Err("its path has a `..` that only some servers would follow");
            }
            segment => segments.push(segment),
        }
    }
    if matches!(decoded.rsplit('/').next(), Some("." | "..")) {
        segments.push("");
    }
    Ok(format!("/{}", segments.join("/")))
}

/// The other paths that servers commonly take a canonical one for. No rule may be avoided by one of them.
pub fn aliases(path: &str) -> Vec<String> {
    if !path.contains("//") && !path.contains(['%', ';', '\\']) {
        return Vec::new();
    }
    let merge = |path: &str| {
        let segments = path.split_inclusive('/').skip(1).filter(|segment| !matches!(*segment, "/" | "./"));
        ["/"].into_iter().chain(segments).collect::<String>()
    };
    let decode = |path: &str| {
        let one = |path: String, own: char| path.replace(&format!("%{:02X}", own as u8), &own.to_string());
        "!$&'()*+,/:;=@\\".chars().fold(path.to_owned(), one).replace('\\', "/")
    };
    // Servlet containers drop a segment's parameters.
    let bare: Vec<_> = path.split('/').map(|segment| segment.split(';').next().unwrap_or_default()).collect();
    let readings = [path.into(), path.replace("%2F", "/"), decode(path), decode(&bare.join("/"))];
    let mut aliases = Vec::from(readings.map(|own: String| merge(&own)));
    aliases.sort();
    aliases.dedup();
    aliases.retain(|alias| alias != path);
    aliases
}

/// Whether a segment holds `..` between what some servers take for separators.
fn climbs(segment: &str) -> bool {
    let parts =
        segment.split(['\\', ';']).flat_map(|part| part.split("%2F")).flat_map(|part| part.split("%5C"));
    parts.into_iter().any(|part| part == "..")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_spelling() {
        for (written, expected) in [
            ("/", Some("/")),
            ("/api/%63hat.postMessage", Some("/api/chat.postMessage")),
            ("/a/%2e%2E/b", Some("/b")),
            ("/a/b/..", Some("/a/")),
            ("/../../a/./b/", Some("/a/b/")),
            ("/@scope%2fname", Some("/@scope%2Fname")),
            ("/%252e", Some("/%252e")),
            ("/%%32e", None),
            ("/a%", None),
            ("/compare/main..next", Some("/compare/main..next")),
            ("/v1/..%2fadmin", None),
            ("/v1/..;/admin", None),
            ("/v1/x\\..\\admin", None),
            ("*", None),
        ] {
            assert_eq!(canonical(written).ok().as_deref(), expected, "{written}");
            assert_eq!(
                expected.and_then(|once| canonical(once).ok()).as_deref(),
                expected,
                "{written} twice"
            );
        }
    }
}
