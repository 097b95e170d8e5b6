import railsim as rs


def test_a_missing_figure_is_explained_first_and_no_note_is_repeated():
    cluster = rs.rail_only("h800", gpus=16, relay="none")
    [notes] = rs.compare([cluster])["notes"]
    assert notes.startswith("No all_to_all") and notes.count("No measurement backs h800") == 1
