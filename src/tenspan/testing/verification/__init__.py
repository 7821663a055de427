"""`verify`, in stages: scope, measure, rules, causes, and then text or HTML."""
