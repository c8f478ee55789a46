//! The host's ports that a sandbox in Landlock mode has bound.
//!
//! While a local collector, reviewer or proxy is down, a sandbox could listen in its place and be sent its key. So this
//! process connects to none of them for as long as that sandbox lives.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

/// How many sandboxes have each.
static CLAIMED: Mutex<BTreeMap<u16, usize>> = Mutex::new(BTreeMap::new());

/// One sandbox's.
#[derive(Default)]
pub struct Claims(Mutex<BTreeSet<u16>>);

pub fn is_claimed(port: u16) -> bool {
    CLAIMED.lock().get(&port).is_some_and(|&count| count > 0)
}

impl Claims {
    /// Call it before the port is bound.
    pub fn add(&self, port: u16) {
        let mut own = self.0.lock();
        if own.insert(port) {
            *CLAIMED.lock().entry(port).or_default() += 1;
        }
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        let mut all = CLAIMED.lock();
        self.0.get_mut().iter().for_each(|port| _ = all.entry(*port).and_modify(|count| *count -= 1));
    }
}
