//! JSON that is read without being copied, and only if every parser would read it alike.

use std::borrow::Cow;
use std::fmt;

use memchr::memchr2;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::message::Unreadable;

/// An object's members.
#[derive(Default)]
pub(crate) struct Members<'a>(pub Vec<(Key<'a>, &'a RawValue)>);

#[derive(Deserialize)]
pub(crate) struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Members<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Members)
            }
        }
        deserializer.deserialize_map(Collect)
    }
}

impl<'a> Members<'a> {
    /// None, if it is not an object.
    pub fn of(value: Option<&'a RawValue>) -> Result<Self, Unreadable> {
        let object = value.map(RawValue::get).filter(|text| text.starts_with('{'));
        object.map_or(Ok(Self::default()), |text| serde_json::from_str(text).map_err(|_| Unreadable::NotJson))
    }

    /// Parsers differ on which repeat wins, and Go's matches keys in any case.
    pub fn raw(&self, name: &'static str) -> Result<Option<&'a RawValue>, Unreadable> {
        let same = |key: &str| {
            key.eq_ignore_ascii_case(name)
                || (!key.is_ascii() && key.to_uppercase().to_lowercase() == name.to_lowercase())
        };
        let mut alike = self.0.iter().filter(|(key, _)| same(&key.0));
        match (alike.next(), alike.next()) {
            (None, _) => Ok(None),
            (Some((key, value)), None) if key.0 == name => Ok(Some(value)),
            _ => Err(Unreadable::Ambiguous(name)),
        }
    }

    pub fn get<T: Deserialize<'a>>(&self, name: &'static str) -> Result<Option<T>, Unreadable> {
        self.raw(name)?.map_or(Ok(None), |value| {
            serde_json::from_str(value.get()).map_err(|_| Unreadable::Invalid(name))
        })
    }

    pub fn required<T: Deserialize<'a>>(&self, name: &'static str) -> Result<T, Unreadable> {
        self.get(name)?.ok_or(Unreadable::Invalid(name))
    }
}

/// Whether any object in this valid JSON has a key twice. It copies no value and does not recurse.
pub(crate) fn repeats_a_key(text: &str) -> bool {
    let (bytes, mut at) = (text.as_bytes(), 0);
    let (mut keys, mut starts, mut last) = (Vec::<Cow<str>>::new(), Vec::new(), "");
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'"' => {
                let start = at;
                at += 1;
                while let Some(skipped) = bytes.get(at..).and_then(|rest| memchr2(b'"', b'\\', rest)) {
                    at += skipped;
                    if bytes[at] == b'"' {
                        break;
                    }
                    at += 2;
                }
                last = text.get(start..=at).unwrap_or_default();
            }
            b':' if last.contains('\\') => {
                // Many parsers turn each lone surrogate into the same character.
                keys.push(serde_json::from_str::<String>(last).map_or("\u{fffd}".into(), Cow::Owned));
            }
            b':' => keys.push(last.trim_matches('"').into()),
            b'{' => starts.push(keys.len()),
            b'}' => {
                let start = starts.pop().unwrap_or_default();
                keys[start..].sort_unstable();
                if keys[start..].windows(2).any(|pair| pair[0] == pair[1]) {
                    return true;
                }
                keys.truncate(start);
            }
            _ => {}
        }
        at += 1;
    }
    false
}

/// `whole` with `part`, which is a slice of it, replaced.
pub(crate) fn splice(whole: &str, part: &str, new: &[u8]) -> Vec<u8> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    [&whole.as_bytes()[..start], new, &whole.as_bytes()[start + part.len()..]].concat()
}

pub(crate) fn array<T: AsRef<[u8]>>(items: &[T]) -> Vec<u8> {
    let items: Vec<_> = items.iter().map(AsRef::as_ref).collect();
    [&b"["[..], &items.join(&b','), b"]"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_key_is_found_at_any_depth_and_in_any_spelling() {
        for (text, repeats) in [
            (r#"{"a":1,"b":{"a":2},"c":[{"a":1},{"a":1}]}"#, false),
            (r#"{"a":"\\","b":"\",\"a\":{}","":"a"}"#, false),
            (r#"{"a":[{"x":{"b":1,"c":{},"b":2}}]}"#, true),
            (r#"{"a" : 1, "\u0061" : 2}"#, true),
            (r#"{"\ud800":1,"\ud801":2}"#, true),
        ] {
            assert_eq!(repeats_a_key(text), repeats, "{text}");
        }
    }
}
