"""What every package needs: errors, checks on input, units, columns, files, notes and display."""
