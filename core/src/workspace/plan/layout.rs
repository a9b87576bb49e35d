//! Turning a recorded step into a plan, around the blocks that are live and cannot move.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::packing::{Item, Placed, Problem};
use super::{Life, NEXT_STEP};
use crate::workspace::heap::{Heap, NONE, NodeId};

/// Where one allocation goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hint {
    pub size: u64,
    pub offset: u64,
    /// The nearest block below it at that time, from which the heap finds the hole at once: an index
    /// into the step's allocations, which [`Plan::fixed`] continues.
    pub neighbour: u32,
}

impl Hint {
    /// For a block that is still live when its successor comes, and so cannot have one place.
    pub const ANYWHERE_ABOVE: u32 = u32::MAX;
}

#[derive(Default)]
pub(super) struct Plan {
    pub hints: Vec<Hint>,
    pub fixed: Vec<NodeId>,
}

/// How a block of the step is placed.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It ends within the step, at this time.
    Packed(u32),
    /// It ends at this time of the next step, before its successor comes, which takes its place.
    Carried(u32),
    Above,
}

impl Plan {
    /// The plan for steps like `step`, which followed one like it, and the runs of pages under it.
    /// `None` if it would not fit the heap.
    pub fn new(
        step: &[Life],
        before: &[Life],
        heap: &Heap,
        page_bytes: u64,
    ) -> Option<(Self, Vec<Range<u64>>)> {
        let length = step.len() as u32;
        let role = |time: u32| match (step[time as usize].freed, before[time as usize].freed) {
            (freed, _) if freed < NEXT_STEP => Role::Packed(freed),
            (_, freed) if freed - NEXT_STEP <= time => Role::Carried(freed - NEXT_STEP),
            _ => Role::Above,
        };
        let roles: Vec<Role> = (0..length).map(role).collect();
        let mut problem = Problem { page_bytes, ..Problem::default() };
        let (mut carried, mut passing) = (FxHashSet::default(), FxHashSet::default());
        for ((life, role), time) in step.iter().zip(&roles).zip(0..) {
            match *role {
                Role::Packed(freed) => {
                    problem.items.push(Item { size: life.size, times: time..freed })
                }
                Role::Carried(freed) => {
                    carried.insert(life.node);
                    let parts = [0..freed, time..length];
                    problem
                        .placed
                        .extend(parts.map(|times| Placed { bytes: heap.range(life.node), times }));
                }
                Role::Above => drop(passing.insert(life.node)),
            }
        }
        let mut fixed: Vec<NodeId> =
            heap.blocks().filter(|node| !carried.contains(node)).chain([NONE]).collect();
        fixed.reverse();
        problem.fixed = super::merge(fixed[1..].iter().map(|&node| heap.range(node)));
        // These may be freed in the next step, so they are no landmarks.
        fixed.retain(|node| !passing.contains(node));

        let packing = problem.solve();
        if packing.end > heap.capacity() {
            return None;
        }
        let mut packed = packing.offsets.iter();
        let hint = |(life, role): (&Life, &Role)| Hint {
            size: life.size,
            offset: match role {
                Role::Packed(_) => *packed.next().expect("each item has an offset"),
                Role::Carried(_) => heap.range(life.node).start,
                Role::Above => packing.end,
            },
            neighbour: Hint::ANYWHERE_ABOVE,
        };
        let mut plan = Self { hints: step.iter().zip(&roles).map(hint).collect(), fixed };
        plan.find_neighbours(&roles, heap);
        Some((plan, packing.pages))
    }

    fn find_neighbours(&mut self, roles: &[Role], heap: &Heap) {
        let length = roles.len() as u32;
        let ends: Vec<u64> = self.fixed.iter().map(|&node| heap.range(node).end).collect();
        let mut live = BTreeMap::new();
        let mut frees = Vec::new();
        for ((role, hint), time) in roles.iter().zip(&self.hints).zip(0..) {
            if let Role::Packed(freed) | Role::Carried(freed) = *role {
                frees.push((freed, hint.offset));
            }
            if let Role::Carried(_) = role {
                live.insert(hint.offset, time);
            }
        }
        frees.sort_unstable();
        let mut frees = frees.into_iter().peekable();
        for ((role, hint), time) in roles.iter().zip(&mut self.hints).zip(0..) {
            while let Some((_, offset)) = frees.next_if(|&(freed, _)| freed <= time) {
                live.remove(&offset);
            }
            if *role != Role::Above {
                let fixed = ends.partition_point(|&end| end <= hint.offset) - 1;
                let nearer = live.range(ends[fixed]..hint.offset).next_back();
                hint.neighbour = nearer.map_or(length + fixed as u32, |(_, &index)| index);
                live.insert(hint.offset, time);
            }
        }
    }
}
