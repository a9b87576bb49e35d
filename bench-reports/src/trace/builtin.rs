//! A made-up training run of a small transformer, for when no trace is given.

use super::{Builder, Trace};

const STEPS: usize = 10;
const LAYERS: usize = 8;
const TOKENS: u64 = 4096;
const WIDTH: u64 = 512;
const VOCABULARY: u64 = 8000;
/// The inputs and outputs of a layer's matrices.
const MATRICES: [(u64, u64); 4] =
    [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)];

struct Program {
    builder: Builder<usize>,
}

impl Program {
    fn alloc(&mut self, bytes: u64) -> usize {
        let id = self.builder.trace.events.len();
        self.builder.alloc(id, bytes, 0).expect("the id is new");
        id
    }

    fn free(&mut self, ids: impl IntoIterator<Item = usize>) {
        for id in ids {
            self.builder.free(&id).expect("the block is live");
        }
    }

    fn matrices() -> impl DoubleEndedIterator<Item = (u64, u64)> {
        [MATRICES; LAYERS].into_iter().flatten().chain([(WIDTH, VOCABULARY)])
    }

    /// A weight and a bias for every matrix, in 32-bit floats.
    fn parameters(&mut self) -> Vec<usize> {
        let sizes =
            Self::matrices().flat_map(|(inputs, outputs)| [4 * inputs * outputs, 4 * outputs]);
        sizes.map(|bytes| self.alloc(bytes)).collect()
    }

    fn step(&mut self, first: bool) {
        let mut saved = Vec::new();
        for (inputs, outputs) in Self::matrices() {
            let cast_weight = self.alloc(2 * inputs * outputs);
            let (normed, moments) = (self.alloc(4 * TOKENS * inputs), self.alloc(8 * TOKENS));
            let output = self.alloc(2 * TOKENS * outputs);
            self.free([normed]);
            saved.push([cast_weight, moments, output]);
        }
        let mut flowing = self.alloc(4 * TOKENS * VOCABULARY);
        let mut gradients = Vec::new();
        for ((inputs, outputs), saved) in Self::matrices().rev().zip(saved.into_iter().rev()) {
            let (onward, half) =
                (self.alloc(2 * TOKENS * inputs), self.alloc(2 * inputs * outputs));
            gradients.extend([self.alloc(4 * inputs * outputs), self.alloc(4 * outputs)]);
            self.free(saved.into_iter().chain([half, std::mem::replace(&mut flowing, onward)]));
        }
        self.free([flowing]);
        if first {
            // Adam's two moments, which stay.
            self.parameters();
            self.parameters();
        }
        let updates = self.parameters();
        self.free(updates.into_iter().chain(gradients));
    }
}

impl Trace {
    /// Ten steps of a made-up transformer's training.
    pub fn built_in() -> Self {
        let mut program = Program { builder: Builder::new() };
        program.parameters();
        for step in 0..STEPS {
            program.builder.step();
            program.step(step == 0);
        }
        Self { name: "built-in".to_owned(), ..program.builder.trace }
    }
}
