//! What a sandbox holds in a secret's place. Clients check a token's form, so it has the same.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use box_core::text::random_bytes;

const SEPARATORS: [char; 4] = ['-', '_', '.', ':'];
/// Marks of a token's kind that no separator follows.
const MARKS: [&str; 3] = ["AKIA", "ASIA", "AIza"];
/// A prefix is kept only if this many characters in a row follow, so that it is not itself the secret.
const MIN_RANDOM: usize = 16;
const MAX_PREFIX: usize = 16;
/// From the narrowest.
const ALPHABETS: [&str; 6] = [
    "0123456789",
    "0123456789abcdef",
    "0123456789ABCDEF",
    "0123456789abcdefghijklmnopqrstuvwxyz",
    "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ",
    ALPHANUMERIC,
];
const ALPHANUMERIC: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

pub(super) fn random(alphabet: &str, length: usize) -> String {
    random_bytes(length)
        .into_iter()
        .map(|byte| char::from(alphabet.as_bytes()[usize::from(byte) % alphabet.len()]))
        .collect()
}

/// Keeps a vendor's prefix such as `sk-ant-api03-`, the length, and the groups of a UUID or the like.
pub(super) fn resembling(secret: &str) -> String {
    if secret.starts_with("eyJ") && secret.matches('.').count() == 2 {
        let [head, claims] = [r#"{"alg":"HS256","typ":"JWT"}"#, r#"{"sub":"placeholder","exp":4102444800}"#];
        let parts = [head.as_bytes(), claims.as_bytes(), &random_bytes(32)];
        return parts.map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
    }
    let (prefix, rest) = secret.split_at(prefix_length(secret));
    let all_of = |alphabet: &&str| rest.chars().all(|c| SEPARATORS.contains(&c) || alphabet.contains(c));
    let alphabet = ALPHABETS.into_iter().find(all_of).unwrap_or(ALPHANUMERIC);
    let numbered = rest
        .split(SEPARATORS)
        .next()
        .is_some_and(|first| first.len() > 3 && first.bytes().all(|b| b.is_ascii_digit()));
    // Elsewhere a separator is part of the randomness, or shows the lengths of a phrase's words.
    let grouped = alphabet.len() <= 16 || numbered;
    let mut placeholder = prefix.to_owned();
    for group in rest.split_inclusive(|c| grouped && SEPARATORS.contains(&c)) {
        let body = group.trim_end_matches(|c| grouped && SEPARATORS.contains(&c));
        let digits = numbered && body.bytes().all(|byte| byte.is_ascii_digit());
        placeholder += &random(if digits { ALPHABETS[0] } else { alphabet }, body.len());
        placeholder += &group[body.len()..];
    }
    placeholder + random(alphabet, MIN_RANDOM.saturating_sub(rest.len())).as_str()
}

fn prefix_length(secret: &str) -> usize {
    let is_word = |word: &&str| {
        let letters = word.trim_end_matches(SEPARATORS).trim_end_matches(|c: char| c.is_ascii_digit());
        (1..=8).contains(&letters.len())
            && word.len() <= letters.len() + 3
            && letters.bytes().all(|b| b.is_ascii_lowercase())
    };
    let words = secret.split_inclusive(SEPARATORS).take_while(is_word).scan(0, |end, word| {
        *end += word.len();
        Some(*end)
    });
    let mark = MARKS.iter().find(|mark| secret.starts_with(*mark)).map(|mark| mark.len());
    let leaves_enough = |&end: &usize| {
        end <= MAX_PREFIX && secret[end..].split(SEPARATORS).any(|run| run.len() >= MIN_RANDOM)
    };
    words.chain(mark).filter(leaves_enough).last().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_has_the_form_of_its_token() {
        // In a form, `9` is a digit, `f` a hexadecimal one, `Z` a capital or digit, and `*` any letter or digit.
        for (secret, form) in [
            ("sk-ant-api03-Qw3rTy_Uiop4sDfGh7jKlZx9cVb-Nm", "sk-ant-api03-******************************"),
            ("ghp_A1b2C3d4E5f6G7h8I9j0K1l2M3n4O5p6Q7r8", "ghp_************************************"),
            ("xoxb-12345-67890-AbCdEfGhIjKlMnOpQrStUvWx", "xoxb-99999-99999-************************"),
            ("AKIAQ3EGRJ7XW2LM5N6P", "AKIAZZZZZZZZZZZZZZZZ"),
            ("123e4567-e89b-12d3-a456-426614174000", "ffffffff-ffff-ffff-ffff-ffffffffffff"),
            ("correct-horse-battery", "*********************"),
            ("pä55", "****************"),
        ] {
            let placeholder = resembling(secret);
            let fits = |(own, wanted): (char, char)| match wanted {
                '9' => own.is_ascii_digit(),
                'f' => ALPHABETS[1].contains(own),
                'Z' => ALPHABETS[4].contains(own),
                '*' => own.is_ascii_alphanumeric(),
                literal => own == literal,
            };
            let fitting = placeholder.len() == form.len() && placeholder.chars().zip(form.chars()).all(fits);
            assert!(fitting && placeholder != secret, "{secret}: {placeholder}");
        }
    }
}
