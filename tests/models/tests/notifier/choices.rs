//! Every sequence of choices that one step can make, one sequence after the other.

/// The choices made so far, each with the number of its alternatives.
#[derive(Default)]
pub struct Choices {
    made: Vec<(usize, usize)>,
    next: usize,
}

impl Choices {
    pub fn below(&mut self, alternatives: usize) -> usize {
        if self.next == self.made.len() {
            self.made.push((0, alternatives));
        }
        self.next += 1;
        self.made[self.next - 1].0
    }

    pub fn either(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn one_of<T: Copy>(&mut self, alternatives: &[T]) -> T {
        alternatives[self.below(alternatives.len())]
    }

    /// Moves on to the next sequence. False once all have been tried.
    pub fn advance(&mut self) -> bool {
        self.next = 0;
        while let Some((choice, alternatives)) = self.made.pop() {
            if choice + 1 < alternatives {
                self.made.push((choice + 1, alternatives));
                return true;
            }
        }
        false
    }
}
