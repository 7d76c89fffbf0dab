//! The crate's tests, as one binary. They need no network, and build every file that they read.

mod chats;
mod cost_file;
mod fixture;
mod held_out;
mod hub;
mod machine;
mod mock_hub;
mod outline;
mod recipe;
mod rows;
mod steps;
