"""Other libraries' signatures on plait's ops. The same name means different things upstream, so each has a module."""
