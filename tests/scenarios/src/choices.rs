//! Where a scenario's choices come from.

/// Choices made by a seed or by a fuzzer's input. Once the input is spent, each is the first option.
pub struct Choices<'a>(Source<'a>);

enum Source<'a> {
    Seed { rng: fastrand::Rng, draws_left: usize },
    Input(&'a [u8]),
}

impl<'a> Choices<'a> {
    /// Choices that count as spent after `draws` bytes, though more can be drawn.
    pub fn seeded(seed: u64, draws: usize) -> Self {
        Self(Source::Seed { rng: fastrand::Rng::with_seed(seed), draws_left: draws })
    }

    /// Choices that follow `input`.
    pub fn following(input: &'a [u8]) -> Self {
        Self(Source::Input(input))
    }

    /// Whether the scenario should come to its end.
    pub fn is_spent(&self) -> bool {
        matches!(self.0, Source::Seed { draws_left: 0, .. } | Source::Input([]))
    }

    /// Any byte.
    pub fn byte(&mut self) -> u8 {
        match &mut self.0 {
            Source::Seed { rng, draws_left } => {
                *draws_left = draws_left.saturating_sub(1);
                rng.u8(..)
            }
            Source::Input(input) => input.split_off_first().copied().unwrap_or(0),
        }
    }

    /// Any 32 bits.
    pub fn word(&mut self) -> u32 {
        u32::from_be_bytes([(); 4].map(|()| self.byte()))
    }

    /// A number below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        let bytes = (limit - 1).checked_ilog2().map_or(0, |bits| bits / 8 + 1);
        (0..bytes).fold(0, |number, _| number << 8 | usize::from(self.byte())) % limit
    }

    /// True about once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of `options`.
    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// A length from 1 to about `4 * typical`, with a liking for very short ones.
    pub fn length(&mut self, typical: usize) -> usize {
        let limit = self.pick(&[typical, typical, 4 * typical, typical / 8 + 1, 3]);
        1 + self.below(limit)
    }
}
