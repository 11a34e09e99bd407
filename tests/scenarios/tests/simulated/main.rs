//! The real engine, driven by one thread, with no clock and no chance but a seed's.

mod seeded;
