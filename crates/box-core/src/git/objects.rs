//! Finds commits and trees in a repository's loose objects and packs. See gitformat-pack(5).

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flate2::bufread::ZlibDecoder;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::{open, read_up_to};
use crate::text::hex;

const MAX_OBJECT: u64 = 16 << 20;
const MAX_DELTA_DEPTH: usize = 4096;
const MAX_CACHED_BYTES: usize = 16 << 20;
const MAX_PACKS: usize = 512;
const KINDS: [&str; 4] = ["commit", "tree", "blob", "tag"];
/// In a pack index: where the table of counts starts, and the ids after it.
const FANOUT: u64 = 8;
const IDS: u64 = FANOUT + 256 * 4;

/// 20 bytes of SHA-1, or 32 of SHA-256.
pub(super) type Id = Vec<u8>;

pub(super) struct Object {
    pub kind: &'static str,
    pub content: Vec<u8>,
}

pub(super) fn id_of(kind: &str, content: &[u8], length: usize) -> Id {
    let mut digest = Context::new(if length == 20 { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
    digest.update(format!("{kind} {}\0", content.len()).as_bytes());
    digest.update(content);
    digest.finish().as_ref().to_vec()
}

pub(super) fn parse_id(text: &[u8]) -> Option<Id> {
    let digits = text.iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
    let byte = |pair: &[u8]| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok();
    text[..digits].chunks(2).map(byte).collect::<Option<Id>>().filter(|_| digits == 40 || digits == 64)
}

pub(super) struct Objects {
    directory: PathBuf,
    /// Each index with its pack.
    packs: Vec<[File; 2]>,
    /// By pack and offset, since neighbours share their delta bases.
    unpacked: HashMap<(usize, u64), Rc<Object>>,
    unpacked_bytes: usize,
}

impl Objects {
    pub fn new(git_directory: &Path) -> Self {
        let directory = git_directory.join("objects");
        let files =
            directory.join("pack").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let packs = files
            .filter(|path| path.extension().is_some_and(|extension| extension == "idx"))
            .filter_map(|index| Some([open(&index)?, open(&index.with_extension("pack"))?]));
        Self {
            packs: packs.take(MAX_PACKS).collect(),
            directory,
            unpacked: HashMap::new(),
            unpacked_bytes: 0,
        }
    }

    /// `None` if it is missing, or is not what its id says.
    pub fn get(&mut self, id: &[u8]) -> Option<Rc<Object>> {
        let packed = (0..self.packs.len()).find_map(|pack| Some((pack, self.offset(pack, id)?)));
        let object = match packed {
            Some((pack, offset)) => self.unpack(pack, offset, id.len(), 0),
            None => self.loose(id).map(Rc::new),
        };
        object.filter(|object| id_of(object.kind, &object.content, id.len()) == id)
    }

    fn loose(&self, id: &[u8]) -> Option<Object> {
        let file = open(&self.directory.join(hex(&id[..1])).join(hex(&id[1..])))?;
        let mut whole = read_up_to(ZlibDecoder::new(BufReader::new(file)), MAX_OBJECT)?;
        let kind = KINDS.into_iter().find(|kind| whole.starts_with(kind.as_bytes()))?;
        Some(Object { kind, content: whole.split_off(whole.iter().position(|&byte| byte == 0)? + 1) })
    }

    fn offset(&self, pack: usize, id: &[u8]) -> Option<u64> {
        let index = &self.packs[pack][0];
        let word = |at: u64| {
            let mut bytes = [0; 4];
            index.read_exact_at(&mut bytes, at).ok().map(|()| u64::from(u32::from_be_bytes(bytes)))
        };
        let (first, width, count) = (u64::from(id[0]), id.len() as u64, word(IDS - 4)?);
        let (mut low, mut high) =
            (if first == 0 { 0 } else { word(FANOUT + 4 * (first - 1))? }, word(FANOUT + 4 * first)?);
        let mut found = vec![0; id.len()];
        while low < high {
            let middle = (low + high) / 2;
            index.read_exact_at(&mut found, IDS + middle * width).ok()?;
            match found[..].cmp(id) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                std::cmp::Ordering::Equal => {
                    let offsets = IDS + count * (width + 4);
                    let offset = word(offsets + 4 * middle)?;
                    let Some(large) = offset.checked_sub(1 << 31) else { return Some(offset) };
                    let at = offsets + 4 * count + 8 * large;
                    return Some(word(at)? << 32 | word(at + 4)?);
                }
            }
        }
        None
    }

    fn unpack(&mut self, pack: usize, offset: u64, id_length: usize, depth: usize) -> Option<Rc<Object>> {
        if let Some(object) = self.unpacked.get(&(pack, offset)) {
            return Some(object.clone());
        }
        let (kind, base) = self.header(pack, offset, id_length)?;
        let base = match base {
            Some(base) if depth < MAX_DELTA_DEPTH => Some(self.unpack(pack, base, id_length, depth + 1)?),
            Some(_) => return None,
            None => None,
        };
        // Read only now, so that a long chain never holds more than one delta in memory.
        let mut reader = self.reader(pack, offset)?;
        self.parse_header(&mut reader, pack, offset, id_length)?;
        let data = read_up_to(ZlibDecoder::new(reader), MAX_OBJECT)?;
        let object = Rc::new(match base {
            Some(base) => Object { kind: base.kind, content: apply(&base.content, &data)? },
            None => Object { kind: KINDS.get(usize::from(kind).checked_sub(1)?)?, content: data },
        });
        self.unpacked_bytes += object.content.len() + size_of::<Object>();
        if self.unpacked_bytes > MAX_CACHED_BYTES {
            (self.unpacked, self.unpacked_bytes) = Default::default();
        }
        self.unpacked.insert((pack, offset), object.clone());
        Some(object)
    }

    fn reader(&self, pack: usize, offset: u64) -> Option<BufReader<&File>> {
        let mut file = &self.packs[pack][1];
        file.seek(SeekFrom::Start(offset)).ok().map(|_| BufReader::with_capacity(1024, file))
    }

    fn header(&self, pack: usize, offset: u64, id_length: usize) -> Option<(u8, Option<u64>)> {
        self.parse_header(&mut self.reader(pack, offset)?, pack, offset, id_length)
    }

    /// An entry's type and, for a delta, the offset of its base.
    fn parse_header(
        &self,
        reader: &mut impl BufRead,
        pack: usize,
        offset: u64,
        id_length: usize,
    ) -> Option<(u8, Option<u64>)> {
        let first = number(reader)?[0];
        let kind = first >> 4 & 7;
        let base = match kind {
            6 => Some(offset.checked_sub(offset_number(reader)?)?),
            7 => {
                let mut id = vec![0; id_length];
                reader.read_exact(&mut id).ok()?;
                Some(self.offset(pack, &id)?)
            }
            _ => None,
        };
        Some((kind, base))
    }
}

/// The bytes of a number in which each but the last has its top bit set.
fn number(reader: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for byte in reader.bytes().take(10) {
        bytes.push(byte.ok()?);
        if bytes.last()? & 128 == 0 {
            return Some(bytes);
        }
    }
    None
}

/// A number in the encoding that packs use for offsets.
pub(super) fn offset_number(reader: &mut impl BufRead) -> Option<u64> {
    Some(number(reader)?.iter().fold(u64::MAX, |sum, byte| sum.wrapping_add(1) << 7 | u64::from(byte & 127)))
}

fn apply(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    number(&mut delta).and(number(&mut delta))?;
    let mut result = Vec::new();
    while let Some(&command) = delta.split_off_first() {
        if command < 128 {
            result.extend(delta.split_off(..usize::from(command))?);
        } else {
            let mut fields = [0u8; 8];
            for bit in (0..7).filter(|bit| command >> bit & 1 == 1) {
                fields[bit] = *delta.split_off_first()?;
            }
            let both = u64::from_le_bytes(fields);
            let (start, length) = (both as u32 as usize, (both >> 32) as usize);
            result.extend(base.get(start..start + if length == 0 { 1 << 16 } else { length })?);
        }
        if result.len() as u64 > MAX_OBJECT {
            return None;
        }
    }
    Some(result)
}
