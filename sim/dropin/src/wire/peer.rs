//! The other processes, and each queue pair's way to its peer.

use std::sync::atomic::Ordering::Relaxed;

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::Operation;
use gdrkit_sim::exec::Incident;
use gdrkit_sim::fabric::Picos;
use gdrkit_sim::nic::{Answer, Request, Sent, Violation};
use gdrkit_sim::{FindingKind, Severity};

use super::faults::{Ends, Leg};
use super::landing::{Window, Windows};
use super::message::{Body, Header, Message, Ticket, Way};
use super::tempo::{Habit, SHORT_BYTES};
use super::{Data, Wire};
use crate::caller::Caller;
use crate::shared::link::{Reader, Writer};
use crate::shared::{Member, MemberId};

/// With more than this unanswered on a link, each queue pair keeps to one request.
const LINK_WINDOW_BYTES: u64 = 1 << 20;

/// A process that this one sends to.
pub struct Peer {
    pub member: Member,
    pub link: Writer<Message>,
    unanswered_bytes: u64,
    /// When to look whether it has read up to a position.
    pub(super) due: Option<(Picos, u64)>,
    /// When the request that it is polling for was executed.
    pub(super) awaits_since: Option<Picos>,
    /// Whether its memory can be written from here, once that has been tried.
    reachable: Option<bool>,
}

/// A process that sends to this one.
pub struct Inbox {
    pub writer: Member,
    pub link: Reader<Message>,
    /// A time, and how far the link had been written then.
    pub sample: (Picos, u64),
}

#[derive(Clone, Copy)]
pub struct Route {
    pub member: MemberId,
    pub qp: u32,
    pub ends: Ends,
}

/// The wire's side of a queue pair.
#[derive(Default)]
pub struct Pair {
    /// The open device that it belongs to.
    pub nic: usize,
    /// Absent if its packets reach no queue pair.
    pub route: Option<Route>,
    /// The call that gave it its peer.
    pub connected: Caller,
    connection: u32,
    /// How many requests have no receipt yet, by their [`Way`].
    unanswered: [u32; 4],
    /// Whether the model waits to hear that a request has left.
    pub held: bool,
    windows: Windows,
    habit: Habit,
}

impl Pair {
    pub fn of(nic: usize) -> Self {
        Self { nic, ..Self::default() }
    }

    pub fn reroute(&mut self, route: Option<Route>, connected: Caller) {
        let connection = self.connection.wrapping_add(1);
        *self = Self { route, connected, connection, ..Self::of(self.nic) };
    }

    pub fn awaits_receipt(&self) -> bool {
        self.unanswered != [0; 4]
    }

    /// Whether to send no more for now: the link is full, or writes could land directly if only
    /// those before them were through.
    fn should_hold(&self, peer: &Peer) -> bool {
        let count = |way: Way| self.unanswered[way as usize];
        match count(Way::Linked) {
            0 => count(Way::Behind) > 0,
            _ => peer.unanswered_bytes > LINK_WINDOW_BYTES,
        }
    }
}

impl Wire {
    pub fn meet(&mut self, id: MemberId) {
        self.peers.entry(id).or_insert_with(|| {
            let member = self.shared.member(id);
            Peer {
                link: Writer::open(self.shared, self.member.id, &member),
                member,
                unanswered_bytes: 0,
                due: None,
                awaits_since: None,
                reachable: None,
            }
        });
    }

    /// Sends a message and its bytes through a link.
    pub fn push(&mut self, to: MemberId, message: Message, data: Option<&Data>) {
        self.meet(to);
        let peer = self.peers.get_mut(&to).expect("just met");
        let (len, mut outcome) = (data.map_or(0, Data::len), Ok(()));
        peer.link.push(self.shared, &peer.member, message, len as u64, |payload| {
            outcome = data.map_or(Ok(()), |data| data.read(payload));
        });
        peer.awaits_since = None;
        match message.body {
            Body::Receipt { ticket, .. } if ticket.bytes <= SHORT_BYTES && data.is_none() => {
                peer.awaits_since = ticket.is_awaited.then_some(self.now);
            }
            _ => peer.link.announce(),
        }
        peer.notify(self.now);
        self.check_copy(outcome);
    }

    /// Lets every peer hear of its receipts.
    pub fn announce(&mut self) {
        self.peers.values_mut().for_each(|peer| peer.link.announce());
    }

    /// The same, but for peers that poll for the receipt of a write, which the program is likely to
    /// answer with one of its own.
    pub fn announce_unawaited(&mut self) {
        let peers = self.peers.values_mut().filter(|peer| peer.awaits_since.is_none());
        peers.for_each(|peer| peer.link.announce());
    }

    pub(super) fn send_request(&mut self, qp: u32, request: &Request<Self>) -> Sent {
        let pair = self.pairs.get_mut(&qp).expect("the model's queue pairs are known");
        let route = pair.route.filter(|route| self.faults.passes(route.ends, Leg::Request));
        let Some((route, peer)) =
            route.and_then(|route| Some((route, self.peers.get_mut(&route.member)?)))
        else {
            return Sent::At(self.now);
        };
        let connection = pair.connection;
        let is_awaited = matches!(request.operation, Operation::Write(_))
            && pair.habit.polls_for_answers()
            && !pair.awaits_receipt();
        let follows_a_rider = pair.unanswered[Way::Riding as usize] > 0;
        let ticket = |way| {
            let bytes = if way == Way::Landed { 0 } else { request.len };
            Ticket { connection, way, bytes, is_awaited }
        };
        let message = |way| Message {
            qp: route.qp,
            body: Body::Request { from_qp: qp, ticket: ticket(way), header: Header::of(request) },
        };
        let direct = match (request.operation, &request.data) {
            (Operation::Write(to), Some(data)) => {
                let place = pair.windows.place(to, request.len, peer.member.epoch().load(Relaxed));
                place.and_then(|place| Some((place, data.sources()?)))
            }
            _ => None,
        };
        let is_next = pair.unanswered.iter().sum::<u32>() == pair.unanswered[Way::Landed as usize];
        let rides =
            request.len <= SHORT_BYTES && peer.is_listening(self.now) && !pair.habit.sends_bursts;
        let landed =
            (direct.as_ref().filter(|_| is_next && !rides)).and_then(|(place, sources)| {
                peer.land(self.shared, message(Way::Landed), place, sources)
            });
        let way = match (landed, &direct) {
            (Some(_), _) => Way::Landed,
            (None, Some(_)) if is_next && rides => Way::Riding,
            (None, Some(_)) => Way::Behind,
            (None, None) => Way::Linked,
        };
        pair.unanswered[way as usize] += 1;
        peer.unanswered_bytes += ticket(way).bytes;
        pair.habit.sends_bursts |= follows_a_rider;
        pair.held = pair.should_hold(peer);
        let sent = if pair.held { Sent::Later } else { Sent::At(self.now) };
        match landed {
            None => self.push(route.member, message(way), request.data.as_ref()),
            Some(outcome) => {
                peer.notify(self.now);
                outcome.unwrap_or_else(|errno| self.report_failed_landing(errno, request));
            }
        }
        if follows_a_rider {
            self.peers[&route.member].member.ring();
        }
        sent
    }

    #[cold]
    fn report_failed_landing(&mut self, errno: Errno, request: &Request<Self>) {
        let caller = request.note.caller;
        if errno == Errno::EFAULT {
            let violation = Violation {
                kind: FindingKind::StaleRegistration,
                summary: "a write's source or target was freed after its registration".to_owned(),
                evidence: vec![("the write was posted".to_owned(), caller)],
            };
            self.reporter.violation(violation, Severity::Error);
        } else if errno != Errno(libc::ESRCH) {
            let summary =
                format!("a write was lost, as its target can no longer be reached: {errno}");
            self.reporter.incident(Incident::Broken, "ibv_post_send", &summary, caller);
        }
    }

    /// Takes a receipt from `from`, and says whether its reply reaches the queue pair.
    pub fn take_receipt(
        &mut self,
        from: MemberId,
        qp: u32,
        ticket: Ticket,
        answer: Option<Answer<()>>,
        window: Option<Window>,
    ) -> bool {
        let Some(peer) = self.peers.get_mut(&from) else {
            return false;
        };
        peer.unanswered_bytes = peer.unanswered_bytes.saturating_sub(ticket.bytes);
        let pair = self.pairs.get_mut(&qp).filter(|pair| pair.connection == ticket.connection);
        let Some((route, pair)) = pair.and_then(|pair| pair.route.zip(Some(pair))) else {
            return false;
        };
        pair.unanswered[ticket.way as usize] -= 1;
        pair.habit.on_receipt(self.is_polling);
        if !matches!(answer, Some(Answer::Done | Answer::Data(()))) {
            // This request will be repeated, and no later one may land before it.
            pair.windows.clear();
        } else if let Some(window) = window
            && *peer.reachable.get_or_insert_with(|| window.is_reachable(peer.member.pid()))
        {
            pair.windows.add(window);
        }
        answer.is_some() && self.faults.passes(route.ends, Leg::Reply)
    }

    /// Whether a queue pair that was held may send again. It says so once.
    pub fn release(&mut self, qp: u32) -> bool {
        let Some(pair) = self.pairs.get_mut(&qp).filter(|pair| pair.held) else {
            return false;
        };
        let peer = pair.route.and_then(|route| self.peers.get(&route.member));
        pair.held = peer.is_some_and(|peer| pair.should_hold(peer));
        !pair.held
    }
}
