//! The way to real servers: lookups and connections, made only once something has been permitted.

mod dial;
mod own;
mod pool;
mod proxy;
mod trust;

pub(crate) use self::dial::{DialError, Dialled, Leave, Wanted};
pub(crate) use self::own::{Endpoint, Failure};
pub(crate) use self::pool::{Lease, Pool, Route};
pub(crate) use self::proxy::Proxies;
pub(crate) use self::trust::Trust;
