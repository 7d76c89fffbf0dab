//! The crate's tests, as one binary. They need no network, and build every file that they read.

mod cache;
mod chats;
mod cost_file;
mod eos;
mod files;
mod fixture;
mod held_out;
mod hub;
mod machine;
mod mock_hub;
mod outline;
mod properties;
mod recipe;
mod rows;
mod shapes;
mod steps;
