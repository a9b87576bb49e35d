//! A send's transitions.
//!
//! | From | When | To |
//! |---|---|---|
//! | `AwaitingPost` | a receive of its tag is posted | `AwaitingStream`; ended if the lengths differ |
//! | `AwaitingStream` | its streams are ready | `AwaitingPull` or `Pushing`; ended if it is empty |
//! | `AwaitingPull` | the receiver has copied, or has given up | ended |
//! | `AwaitingPull` | the receiver cannot map the memory | `AwaitingStream` |
//! | `Pushing` | all bytes are delivered, and confirmed if the post says so | ended |
//! | any but `AwaitingPull` | either side gives up, and no byte has been issued | ended |

use smallvec::SmallVec;

use super::lane::Cargo;
use super::matching::Half;
use super::op::{Reach, Role, State};
use super::{Engine, OpId, Owner, PeerIndex, Status, Submission};
use crate::Backend;
use crate::channel::error::text;
use crate::channel::wire::{Frame, Grant, Outcome, Post, Tag};
use crate::channel::{Error, MAX_ADVERTISED, Result};
use crate::memory::{Intent, MemoryKind};

/// A receive of the peer's, from its post until no frame about it is expected.
pub(super) struct Posted {
    tag: Tag,
    len: u64,
    pub memory: MemoryKind,
    may_pull: bool,
    confirm: bool,
    /// What is left of its grants, oldest first.
    grants: SmallVec<[Grant; 1]>,
    send: Option<OpId>,
}

impl<B: Backend> Engine<B> {
    #[inline]
    pub fn send(&mut self, status: &Status, submission: Submission<B>, owner: Owner) -> OpId {
        match self.submit(status, submission, Role::Send, owner) {
            Ok(id) => self.start_send(id),
            Err(id) => id,
        }
    }

    #[inline]
    pub(super) fn start_send(&mut self, id: OpId) -> OpId {
        let op = &mut self.ops[id];
        (op.state, op.intent) = (State::AwaitingPost, Intent::Read);
        let (peer, tag) = (op.peer(), op.tag);
        self.watch_streams(id);
        self.pair(peer, tag, Half::Send(id));
        id
    }

    /// Lets a send start at once if its post has come but has not been polled.
    #[inline]
    pub fn look_for_post(&mut self, id: OpId) {
        if self.ops[id].state == State::AwaitingPost {
            self.poll_ports();
            self.follow_up();
        }
    }

    #[inline]
    pub(super) fn on_post(&mut self, peer: PeerIndex, post: Post) {
        let (posts, index) = (&mut self.peers[peer].posts, post.id as usize);
        if index >= posts.len() && index < 2 * MAX_ADVERTISED {
            posts.resize_with(index + 1, || None);
        }
        let Some(place @ None) = posts.get_mut(index) else {
            return self.accuse(peer, "a receive's number is in use or too large");
        };
        *place = Some(Posted {
            tag: post.tag,
            len: post.len,
            memory: post.memory,
            may_pull: post.may_pull,
            confirm: post.confirm,
            grants: post
                .grant
                .map_or_else(SmallVec::new, |grant| [grant].into()),
            send: None,
        });
        self.pair(peer, post.tag, Half::Post(post.id));
    }

    /// `None` for a frame that has crossed the transfer's end.
    #[inline]
    pub(super) fn posted(&mut self, peer: PeerIndex, post: u32) -> Option<&mut Posted> {
        self.peers[peer].posts.get_mut(post as usize)?.as_mut()
    }

    #[inline]
    pub(super) fn post_of(&mut self, id: OpId) -> &mut Posted {
        let op = &self.ops[id];
        (self.posted(op.peer(), op.post)).expect("the send is paired")
    }

    #[inline]
    fn pair(&mut self, peer: PeerIndex, tag: Tag, half: Half) {
        let Some((id, post)) = self.peers[peer].matcher.pair(tag, half) else {
            return;
        };
        self.ops[id].post = post;
        let posted = self.post_of(id);
        posted.send = Some(id);
        let (expected, confirm) = (posted.len, posted.confirm);
        let op = &mut self.ops[id];
        (op.state, op.confirm) = (State::AwaitingStream, confirm);
        let sent = op.len;
        if sent == expected {
            self.advance(id);
        } else {
            let error = Error::LengthMismatch { sent, expected };
            self.end_unmoved(id, Outcome::Mismatch { sent }, Err(error));
        }
    }

    #[inline]
    pub(super) fn advance_send(&mut self, id: OpId) {
        let op = &self.ops[id];
        if op.state == State::AwaitingStream {
            if !op.ready {
                return;
            } else if op.len == 0 {
                return self.end_unmoved(id, Outcome::Done, Ok(()));
            }
            let (peer, post) = (op.peer(), op.post);
            if self.post_of(id).may_pull && self.offer(id) {
                self.ops[id].state = State::AwaitingPull;
                return;
            }
            self.ops[id].state = State::Pushing;
            if self.post_of(id).grants.is_empty() {
                self.tell(peer, &Frame::Ask { id: post });
            }
        }
        self.push(id);
    }

    /// Issues as many bytes as there are grants and staging memory for.
    #[inline]
    fn push(&mut self, id: OpId) {
        while self.ops[id].issued < self.ops[id].len {
            let Some(&grant) = self.post_of(id).grants.first() else {
                return;
            };
            if matches!(self.ops[id].reach, Reach::Undecided)
                && let Err(reason) = self.choose_push_lane(id, &grant)
            {
                let error = Error::LaneUnavailable {
                    reason: text(&reason),
                };
                return self.end_unmoved(id, Outcome::NoLane { reason }, Err(error));
            }
            let Some(len) = self.issue(id, &grant) else {
                return;
            };
            self.ops[id].issued += len;
            let grants = &mut self.post_of(id).grants;
            if len == grant.len {
                grants.remove(0);
            } else {
                grants[0].len -= len;
                grants[0].place.address = grant.place.address.wrapping_add(len);
            }
        }
        if !self.ops[id].confirm {
            self.forget_post(id);
        }
    }

    /// The lane has got some of a send's bytes to the peer.
    #[inline]
    pub(super) fn delivered(&mut self, cargo: &Cargo) {
        let op = &mut self.ops[cargo.op];
        op.moved += cargo.source.len;
        if op.moved == op.len && !op.confirm && op.state == State::Pushing {
            self.end(cargo.op, Ok(()));
        }
        self.unload(cargo);
    }

    pub(super) fn on_grant(&mut self, peer: PeerIndex, post: u32, grant: Grant) {
        if let Some(posted) = self.posted(peer, post) {
            posted.grants.push(grant);
            if let Some(id) = posted.send {
                self.advance(id);
            }
        }
    }

    pub(super) fn on_decline(&mut self, peer: PeerIndex, post: u32, reason: String) {
        self.peers[peer].ways.stop_pulling(reason);
        let Some(posted) = self.posted(peer, post) else {
            return;
        };
        posted.may_pull = false;
        if let Some(id) = (posted.send).filter(|&id| self.ops[id].state == State::AwaitingPull) {
            self.ops[id].state = State::AwaitingStream;
            match self.ops[id].gave_up.clone() {
                Some(error) => self.cancel_send(id, error),
                None => self.advance(id),
            }
        }
    }

    pub(super) fn on_recv_ended(&mut self, peer: PeerIndex, post: u32, outcome: Outcome) {
        if let Some(id) = self.posted(peer, post).and_then(|posted| posted.send) {
            self.forget_post(id);
            let result = self.ops[id].result_of(outcome);
            self.end(id, result);
        }
    }

    pub(super) fn on_withdraw(&mut self, peer: PeerIndex, post: u32, outcome: Outcome) {
        match self.posted(peer, post).map(|it| (it.send, it.tag)) {
            Some((Some(id), _)) if self.can_stop(id) => {
                let result = self.ops[id].result_of(outcome);
                self.end_unmoved(id, Outcome::Cancelled, result);
            }
            Some((None, tag)) => {
                self.peers[peer].matcher.remove(tag, Half::Post(post));
                self.peers[peer].posts[post as usize] = None;
                let (id, outcome) = (post, Outcome::Cancelled);
                self.tell(peer, &Frame::SendEnded { id, outcome });
            }
            _ => {}
        }
    }

    pub(super) fn cancel_send(&mut self, id: OpId, error: Error) {
        let op = &self.ops[id];
        let peer = op.peer();
        match op.state {
            State::AwaitingPost => {
                self.peers[peer].matcher.remove(op.tag, Half::Send(id));
                self.end(id, Err(error));
            }
            State::AwaitingPull => self.tell(peer, &Frame::Retract { id: op.post }),
            _ if self.can_stop(id) => self.end_unmoved(id, Outcome::Cancelled, Err(error)),
            _ => {}
        }
    }

    /// Whether a paired send has left the receiver's buffer and its own untouched.
    fn can_stop(&self, id: OpId) -> bool {
        self.ops[id].issued == 0 && self.ops[id].state != State::AwaitingPull
    }

    /// Ends a paired send, and with it the receive.
    fn end_unmoved(&mut self, id: OpId, outcome: Outcome, result: Result<()>) {
        let op = &self.ops[id];
        self.tell(
            op.peer(),
            &Frame::SendEnded {
                id: op.post,
                outcome,
            },
        );
        self.forget_post(id);
        self.end(id, result);
    }

    /// Frees the number of a paired send's post, unless that has been done.
    #[inline]
    pub(super) fn forget_post(&mut self, id: OpId) {
        let op = &self.ops[id];
        self.peers[op.peer()].posts[op.post as usize].take_if(|posted| posted.send == Some(id));
    }
}
