//! The crate's tests, as one binary. They need no network, and build every file that they read.

mod cache;
mod chats;
mod cost_file;
mod eos;
mod files;
mod fixture;
mod held_out;
mod hub;
mod hub_data;
mod limits;
mod machine;
mod marks;
mod mock_hub;
mod outline;
mod preferences;
mod properties;
mod reasoning;
mod recipe;
mod rows;
mod shapes;
mod sources;
mod steps;
mod tables;
mod tokenizer;
mod unread;
mod vendors;
