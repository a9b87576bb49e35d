//! Handing file descriptors to unrelated processes of the same user.
//!
//! Virtual memory is exported as a descriptor, which only a Unix socket carries without special
//! rights. One thread serves them all on an abstract socket, which leaves no file behind. A caller
//! must run as this user and know the descriptor's random ticket.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, sockopt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::host::random;

/// How long either side waits for the other.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_ACCEPT: Duration = Duration::from_millis(10);

static COURIER: Mutex<Option<u64>> = Mutex::new(None);
static OFFERED: Mutex<BTreeMap<u64, OwnedFd>> = Mutex::new(BTreeMap::new());

/// What another process needs to fetch a descriptor.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    courier: u64,
    number: u64,
}

/// Keeps a descriptor on offer.
#[derive(Debug)]
pub(super) struct Offer(pub(super) Ticket);

impl Offer {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        let mut running = COURIER.lock();
        let courier = match *running {
            Some(courier) => courier,
            None => *running.insert(start()?),
        };
        let number = random();
        OFFERED.lock().insert(number, fd);
        Ok(Self(Ticket { courier, number }))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        OFFERED.lock().remove(&self.0.number);
    }
}

fn address(courier: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gdrkit-{courier:016x}"))
}

fn start() -> io::Result<u64> {
    let courier = random();
    let listener = UnixListener::bind_addr(&address(courier)?)?;
    thread::Builder::new().name("gdrkit-export".into()).spawn(move || {
        for caller in listener.incoming() {
            match caller {
                // A caller that is not served sees the connection close, and reports that.
                Ok(caller) => drop(serve(caller)),
                Err(_) => thread::sleep(RETRY_ACCEPT),
            }
        }
    })?;
    Ok(courier)
}

fn admit(peer: &UnixStream) -> io::Result<()> {
    if socket::getsockopt(peer, sockopt::PeerCredentials)?.uid() != nix::unistd::geteuid().as_raw()
    {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "the peer runs as another user",
        ));
    }
    peer.set_read_timeout(Some(PATIENCE))
}

fn serve(mut caller: UnixStream) -> io::Result<()> {
    admit(&caller)?;
    let mut number = [0; 8];
    caller.read_exact(&mut number)?;
    if let Some(fd) = OFFERED.lock().get(&u64::from_le_bytes(number)) {
        let (byte, fds) = ([IoSlice::new(&[0])], [fd.as_raw_fd()]);
        let rights = [ControlMessage::ScmRights(&fds)];
        socket::sendmsg::<()>(caller.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    }
    Ok(())
}

impl Ticket {
    pub(super) fn fetch(self) -> io::Result<OwnedFd> {
        let mut courier = UnixStream::connect_addr(&address(self.courier)?)?;
        admit(&courier)?;
        courier.write_all(&self.number.to_le_bytes())?;
        let (mut byte, mut control) = ([0], nix::cmsg_space!(RawFd));
        let mut buffers = [IoSliceMut::new(&mut byte)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let reply = loop {
            match socket::recvmsg::<()>(
                courier.as_raw_fd(),
                &mut buffers,
                Some(&mut control),
                flags,
            ) {
                Err(nix::Error::EINTR) => {}
                reply => break reply?.cmsgs()?.next(),
            }
        };
        match reply {
            Some(ControlMessageOwned::ScmRights(fds)) => {
                // SAFETY: the kernel made the descriptor for this process just now.
                Ok(unsafe { OwnedFd::from_raw_fd(fds[0]) })
            }
            _ => Err(io::Error::new(io::ErrorKind::NotFound, "the export was withdrawn")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_descriptor_is_served_to_its_ticket_until_the_offer_is_dropped() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"memory").unwrap();
        let offer = Offer::new(file.into()).unwrap();
        let ticket = offer.0;

        let mut contents = [0; 6];
        File::from(ticket.fetch().unwrap()).read_exact_at(&mut contents, 0).unwrap();
        assert_eq!(&contents, b"memory");

        let wrong = Ticket { number: !ticket.number, ..ticket };
        assert_eq!(wrong.fetch().unwrap_err().kind(), io::ErrorKind::NotFound);
        drop(offer);
        assert_eq!(ticket.fetch().unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
