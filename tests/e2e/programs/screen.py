"""A full-screen program. `w` writes the next file in `guarded`, and `q` saves the other keys and ends.

It also runs the script `order`, once that appears.
"""

import curses
import os
import subprocess
import threading
import time


def obey():
    while not os.path.exists("order"):
        time.sleep(0.05)
    subprocess.run(["sh", "order"])


def main(screen):
    keys, count = "", 0
    screen.addstr(3, 5, "the agent's screen", curses.A_BOLD)
    while (key := screen.getkey()) != "q":
        keys += key
        if key == "w":
            count += 1
            try:
                open(f"guarded/{count}", "w").close()
                screen.addstr(5 + count, 5, f"{count} written")
            except PermissionError:
                screen.addstr(5 + count, 5, f"{count} refused")
    return keys


threading.Thread(target=obey, daemon=True).start()
typed = curses.wrapper(main)
with open("keys.new", "w") as file:
    file.write(typed)
os.rename("keys.new", "keys")
