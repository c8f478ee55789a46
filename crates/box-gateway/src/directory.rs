//! Synthetic addresses, which stand for a name or for a whole destination.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use box_core::host::{GATEWAY_PORT, Host};
use parking_lot::Mutex;

/// Addresses below this in each block are left for the sandbox itself.
const FIRST: usize = 256;
const CAPACITY: usize = 65_000;

/// Where a connection was meant to go.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Destination {
    /// From `host[:port]`.
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
            Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => (host, port.parse().ok()),
            Some(_) => return None,
            None => (text, default_port),
        };
        let bracketed = host.starts_with('[') == host.contains(':');
        Some(Self { host: Host::parse(host).filter(|_| bracketed)?, port: port.filter(|&port| port != 0)? })
    }
}

/// Names get addresses in 198.18.0.0/16 and destinations in 198.19.0.0/16, so the address that a
/// connection arrives at says all about it, on any port and with no state per connection.
#[derive(Default)]
pub(crate) struct Directory {
    names: Mutex<Block<Host, 18>>,
    destinations: Mutex<Block<Destination, 19>>,
}

/// When it is full the oldest address is reused. What is decided is always what it means now.
struct Block<T, const SECOND_OCTET: u8> {
    slots: Vec<T>,
    index: HashMap<T, usize>,
    oldest: usize,
}

impl<T, const SECOND_OCTET: u8> Default for Block<T, SECOND_OCTET> {
    fn default() -> Self {
        Self { slots: Vec::new(), index: HashMap::new(), oldest: 0 }
    }
}

impl<T: Clone + Eq + Hash, const SECOND_OCTET: u8> Block<T, SECOND_OCTET> {
    fn address(&mut self, value: T) -> Ipv4Addr {
        let slot = self.index.get(&value).copied().unwrap_or_else(|| self.insert(value));
        let [high, low] = ((FIRST + slot) as u16).to_be_bytes();
        Ipv4Addr::new(198, SECOND_OCTET, high, low)
    }

    fn insert(&mut self, value: T) -> usize {
        let mut slot = self.slots.len();
        if slot < CAPACITY {
            self.slots.push(value.clone());
        } else {
            (slot, self.oldest) = (self.oldest, (self.oldest + 1) % CAPACITY);
            self.index.remove(&std::mem::replace(&mut self.slots[slot], value.clone()));
        }
        self.index.insert(value, slot);
        slot
    }

    fn get(&self, address: IpAddr) -> Option<T> {
        let IpAddr::V4(address) = address else { return None };
        let [first, second, high, low] = address.octets();
        let slot = usize::from(u16::from_be_bytes([high, low])).checked_sub(FIRST)?;
        self.slots.get(slot).filter(|_| [first, second] == [198, SECOND_OCTET]).cloned()
    }
}

impl Directory {
    pub fn address_of(&self, name: Host) -> Ipv4Addr {
        self.names.lock().address(name)
    }

    /// A synthetic address stands for the name that was looked up.
    pub fn meaning(&self, to: Destination) -> Destination {
        let name = to.host.address().and_then(|address| self.names.lock().get(address));
        Destination { host: name.unwrap_or(to.host), port: to.port }
    }

    pub fn steer(&self, to: SocketAddr) -> SocketAddrV4 {
        let to = self.meaning(Destination { host: to.ip().into(), port: to.port() });
        SocketAddrV4::new(self.destinations.lock().address(to), GATEWAY_PORT)
    }

    pub fn destination(&self, steered: IpAddr) -> Option<Destination> {
        self.destinations.lock().get(steered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_block_reuses_its_oldest_address() {
        let mut block = Block::<usize, 18>::default();
        let addresses: Vec<_> = (0..CAPACITY + 2).map(|value| block.address(value)).collect();
        assert_eq!(addresses[CAPACITY], addresses[0]);
        assert_eq!(block.get(addresses[0].into()), Some(CAPACITY));
        assert_eq!(block.get(addresses[2].into()), Some(2));
        assert_eq!(block.index.len(), CAPACITY);
    }
}
