//! TCP servers on loopback that speak whatever a test likes, and a proxy made of one.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

/// All that a server has been sent.
#[derive(Default)]
pub struct Heard(Mutex<Vec<u8>>);

impl Heard {
    /// Reads up to and including `end`, or to the end of the stream, and returns that.
    pub fn until(&self, stream: &mut impl Read, end: &str) -> String {
        let (mut read, mut byte) = (Vec::new(), [0]);
        while !read.ends_with(end.as_bytes()) && stream.read_exact(&mut byte).is_ok() {
            read.extend(byte);
            self.0.lock().extend(byte);
        }
        String::from_utf8_lossy(&read).into_owned()
    }

    /// Sends each line back.
    pub fn echo(&self, stream: &mut (impl Read + Write)) {
        while let line = self.until(stream, "\n")
            && !line.is_empty()
            && stream.write_all(line.as_bytes()).is_ok()
        {}
    }
}

pub struct RawServer {
    pub port: u16,
    heard: Arc<Heard>,
    connections: Arc<AtomicUsize>,
    listener: TcpListener,
}

impl RawServer {
    pub fn new(serve: impl Fn(TcpStream, &Heard) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, accepting) = (listener.local_addr().unwrap().port(), listener.try_clone().unwrap());
        let this = Self { port, heard: Arc::default(), connections: Arc::default(), listener };
        let (heard, connections, serve) = (this.heard.clone(), this.connections.clone(), Arc::new(serve));
        std::thread::spawn(move || {
            for stream in accepting.incoming().map_while(Result::ok) {
                connections.fetch_add(1, SeqCst);
                let (heard, serve) = (heard.clone(), serve.clone());
                std::thread::spawn(move || serve(stream, &heard));
            }
        });
        this
    }

    /// A proxy that leads to this port of loopback whatever it is asked for, if the head holds `login`.
    pub fn proxy(to: u16, login: &'static str) -> Self {
        Self::new(move |mut client, heard| {
            let head = heard.until(&mut client, "\r\n\r\n");
            if !head.contains(login) {
                return client.write_all(b"HTTP/1.1 407 Log In\r\nContent-Length: 0\r\n\r\n").unwrap();
            }
            let mut server = TcpStream::connect(("127.0.0.1", to)).unwrap();
            if head.starts_with("CONNECT ") {
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            } else {
                server.write_all(head.as_bytes()).unwrap();
            }
            std::thread::scope(|scope| {
                for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                    scope.spawn(move || {
                        drop((std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)))
                    });
                }
            });
        })
    }

    pub fn heard(&self) -> String {
        String::from_utf8_lossy(&self.heard.0.lock()).into_owned()
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }
}

impl Drop for RawServer {
    fn drop(&mut self) {
        let _ = nix::sys::socket::shutdown(
            std::os::fd::AsRawFd::as_raw_fd(&self.listener),
            nix::sys::socket::Shutdown::Both,
        );
    }
}

/// A port of loopback that nothing listens on, from below the range that the kernel hands out.
pub fn free_port() -> u16 {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let candidate =
        || (20_000 + (std::process::id() as usize * 50 + NEXT.fetch_add(1, SeqCst)) % 10_000) as u16;
    std::iter::repeat_with(candidate).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}
