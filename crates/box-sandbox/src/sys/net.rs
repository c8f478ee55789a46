//! Socket calls with raw addresses, and the set-up of a network interface.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// The most that one message can carry.
pub const SCM_MAX_FD: usize = 253;
// From asm-generic/socket.h; `libc` has no binding for it.
const SO_NETNS_COOKIE: i32 = 71;

/// Takes at most 16 descriptors, and the kernel closes the rest. `nix` would leak those of a message that is cut.
pub fn receive_with_descriptors(socket: BorrowedFd, buffer: &mut [u8]) -> nix::Result<(usize, Vec<OwnedFd>)> {
    const HEAD: usize = size_of::<libc::cmsghdr>();
    let mut space = [0u8; HEAD + 16 * size_of::<RawFd>()];
    let mut part = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: the structure is integers and pointers, for which zero is valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
    (message.msg_control, message.msg_controllen) = (space.as_mut_ptr().cast(), space.len() as _);
    // SAFETY: the kernel writes only to the two buffers, within their lengths and at any alignment.
    let length =
        Errno::result(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) })?;
    let rights = space[8..HEAD] == *[libc::SOL_SOCKET, libc::SCM_RIGHTS].map(i32::to_ne_bytes).as_flattened();
    let end = space.first_chunk().filter(|_| rights).map_or(0, |end| usize::from_ne_bytes(*end));
    let numbers = space.get(HEAD..end).unwrap_or_default().as_chunks::<4>().0.iter();
    // SAFETY: the kernel has just installed these descriptors, so nothing else owns them.
    let descriptors = numbers.map(|fd| unsafe { OwnedFd::from_raw_fd(RawFd::from_ne_bytes(*fd)) });
    Ok((length as usize, descriptors.collect()))
}

/// With the arguments as a sandbox has given them.
pub fn socket(family: i32, kind: i32, protocol: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the arguments are integers, and `socket` returns a new descriptor.
    unsafe { super::owned(libc::socket(family, kind, protocol).into()) }
}

pub fn connect(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel copies `address.len()` bytes of `address`, at any alignment.
    Errno::result(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
        .map(drop)
}

pub fn bind(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel copies `address.len()` bytes of `address`, at any alignment.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
        .map(drop)
}

/// An empty `address` is none.
pub fn send(
    socket: BorrowedFd,
    address: &[u8],
    data: &[u8],
    control: &[u8],
    flags: i32,
) -> nix::Result<usize> {
    let mut part = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
    // SAFETY: the structure is integers and pointers, for which zero is valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    if !address.is_empty() {
        (message.msg_name, message.msg_namelen) = (address.as_ptr().cast_mut().cast(), address.len() as u32);
    }
    (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
    (message.msg_control, message.msg_controllen) = (control.as_ptr().cast_mut().cast(), control.len() as _);
    // SAFETY: the kernel only copies from the three slices, within their lengths and at any alignment.
    Errno::result(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, flags) }).map(|sent| sent as usize)
}

fn option<const N: usize>(socket: BorrowedFd, name: i32) -> nix::Result<[u8; N]> {
    let (mut value, mut length) = ([0; N], N as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &mut length)
    };
    Errno::result(result).map(|_| value)
}

/// The address family and the type.
pub fn kind(socket: BorrowedFd) -> nix::Result<(i32, i32)> {
    let read = |name| option(socket, name).map(i32::from_ne_bytes);
    Ok((read(libc::SO_DOMAIN)?, read(libc::SO_TYPE)?))
}

/// Identifies the network namespace that a socket belongs to.
pub fn namespace(socket: BorrowedFd) -> nix::Result<u64> {
    option(socket, SO_NETNS_COOKIE).map(u64::from_ne_bytes)
}

/// Brings loopback up with a second address. Its whole subnet becomes local.
pub fn raise_loopback(socket: BorrowedFd, address: Ipv4Addr, netmask: Ipv4Addr) -> nix::Result<()> {
    let configure = |name: &[u8], request, value: &[u8]| {
        // An `ifreq` is the interface's name followed by a union.
        let mut bytes = [0u8; size_of::<libc::ifreq>()];
        bytes[..name.len()].copy_from_slice(name);
        bytes[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
        // SAFETY: these requests read one `ifreq`, which is the size of `bytes`, and no pointer in it.
        Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request, bytes.as_mut_ptr()) }).map(drop)
    };
    let inet = |ip: Ipv4Addr| [&(libc::AF_INET as u16).to_ne_bytes()[..], &[0, 0], &ip.octets()].concat();
    configure(b"lo", libc::SIOCSIFFLAGS, &(libc::IFF_UP as u16).to_ne_bytes())?;
    configure(b"lo:0", libc::SIOCSIFADDR, &inet(address))?;
    configure(b"lo:0", libc::SIOCSIFNETMASK, &inet(netmask))
}
